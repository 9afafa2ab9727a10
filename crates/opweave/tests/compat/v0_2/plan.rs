//! Sizes, data parallelism, the operation graph and the choice of a split.

use std::error::Error;

use opweave::exec::{Actor, Job, Tensor};
use opweave::graph::{Graph, Task};
use opweave::pipeline::split::{Block, Measurement, Rank, Setup, choose};
use opweave::pipeline::{Named, Pipeline};
use opweave::schedule::{self, Operations, Schedule};
use opweave::text::Source;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

const GRAPH: &[u8] = include_bytes!("stored/graph.json");
const PLAN: &[u8] = include_bytes!("stored/plan.json");

#[test]
fn a_stored_graph_and_its_plan_keep_their_sizes() -> Outcome {
    let graph = Graph::read(&Source::from_bytes("graph.json", GRAPH)?)?;
    let plan = schedule::check(Schedule::read(&Source::from_bytes("plan.json", PLAN)?)?)?;
    assert_eq!(plan.makespan(), 21.0);
    for graph in [&graph, plan.graph()] {
        assert_eq!((graph.actor_count(), graph.bandwidth()), (4, Some(8.0)));
        let first = graph.find_task("0F0").ok_or("no such task")?;
        assert_eq!(graph.task(first).size(), 4.0);
    }
    assert_eq!(graph.to_json(), plan.graph().to_json());
    Ok(())
}

#[test]
fn a_transfer_takes_its_size_over_the_bandwidth() -> Outcome {
    let graph = Graph::builder()
        .bandwidth(2.0)
        .task(Task::new("a", "A").size(8.0))
        .task(Task::new("b", "B").input("a"))
        .build()?;
    let plan = schedule::plan(&graph)?;
    assert_eq!(plan.makespan(), 6.0);
    for operations in [
        Operations::of_graph(&graph),
        Operations::in_bind_order(&graph),
        Operations::of_schedule(plan.schedule())?,
    ] {
        let order = operations.order().map_err(|_| "a cycle")?;
        assert_eq!(order.len(), operations.nodes().len());
        assert!(operations.to_dot().contains("digraph"));
    }
    Ok(())
}

#[test]
fn a_model_is_split_and_copied() -> Outcome {
    let blocks = [("embed", 1.0), ("layer", 2.0), ("head", 3.0)];
    let model = Measurement::new(blocks.map(|(name, time)| Block::new(name, time, 2.0 * time)));
    let setup = Setup::new(Named::OneForwardOneBackward, [Rank::default(); 2], 8);
    assert_eq!(choose(&model, &setup)?.cuts(), [2]);

    let copies = Pipeline::new(Named::OneForwardOneBackward, 2, 4).data_parallel(2);
    assert_eq!(copies.graph()?.actor_count(), 4);
    Ok(())
}

#[tokio::test]
async fn a_caller_submits_without_blocking() -> Outcome {
    let task = Task::new("double", "A").takes_input();
    let plan = schedule::plan(&Graph::builder().task(task).output("double").build()?)?;
    let caller = Job::alone()?.run(&plan).drive(|_name| {
        Actor::new(()).tasks(|(), task| {
            let x = task.argument().tensor()?.item::<i64>()?;
            Ok(Tensor::scalar(2 * x))
        })
    })?;
    let pending = caller.submit_async(Tensor::scalar(21i64)).await?;
    assert_eq!(pending.await?[0][0].item::<i64>()?, 42);
    Ok(caller.close()?)
}
