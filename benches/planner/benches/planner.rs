//! Each stage of the planner alone, for tuning: `cargo bench -p opweave-bench-planner`.

use std::hint::black_box;

use anyhow::Result;
use criterion::{BatchSize, Criterion, Throughput};
use opweave_bench_planner::{naive_split_pipeline, one_f_one_b};
use opweave_graph::Graph;
use opweave_schedule::{Schedule, check, plan, reorder};
use opweave_text::Source;

fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    for microbatches in [256, 2560] {
        stages(&mut criterion, microbatches)?;
    }
    let graph = naive_split_pipeline(8, 32)?;
    criterion.bench_function("reorder 8x32", |bencher| {
        bencher.iter(|| reorder(black_box(&graph)))
    });
    criterion.final_summary();
    Ok(())
}

fn stages(criterion: &mut Criterion, microbatches: usize) -> Result<()> {
    let graph = one_f_one_b(64, microbatches)?;
    let planned = plan(&graph)?;
    let graph_file = Source::from_bytes("graph.json", graph.to_json())?;
    let plan_file = Source::from_bytes("plan.json", planned.to_json())?;

    let mut group = criterion.benchmark_group(format!("1f1b 64x{microbatches}"));
    group.throughput(Throughput::Elements(graph.task_count() as u64));
    group.bench_function("read graph", |bencher| {
        bencher.iter(|| Graph::read(&graph_file))
    });
    group.bench_function("plan and check", |bencher| {
        bencher.iter(|| plan(black_box(&graph)))
    });
    group.bench_function("check", |bencher| {
        bencher.iter_batched(|| planned.schedule().clone(), check, BatchSize::LargeInput);
    });
    group.bench_function("write plan", |bencher| bencher.iter(|| planned.to_json()));
    group.bench_function("read plan", |bencher| {
        bencher.iter(|| Schedule::read(&plan_file))
    });
    group.finish();
    Ok(())
}
