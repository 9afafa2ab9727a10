//! The fuzzer's way to the readers of Slurm's output.

use opweave_select::{Need, Order, choose};

use crate::partitions;
use crate::record::Record;

/// Reads `text` as what each of Slurm's commands prints.
pub fn fuzz(text: &str) {
    for record in Record::parse_all(text) {
        let (
            Record {
                id,
                name,
                state,
                partition,
                reason,
                ..
            },
            (code, signal),
        ) = (&record, record.exit);
        let dir = record.dir.display();
        let as_sacct = format!("{id}|{name}|{state}|{partition}|{code}:{signal}|{reason}|{dir}");
        assert_eq!(Record::parse_all(&as_sacct), [record]);
    }
    if let Some(seconds) = partitions::parse_time(text).map(|time| time.as_secs()) {
        let (days, rest) = (seconds / 86_400, seconds % 86_400);
        let spelt = format!("{days}-{}:{}:{}", rest / 3_600, rest / 60 % 60, rest % 60);
        let again = partitions::parse_time(&spelt).map(|time| time.as_secs());
        assert_eq!(again, u32::try_from(days).ok().map(|_| seconds));
    }
    let mut queues = partitions::queues(text);
    partitions::add_backlog(&mut queues, text);
    assert!(queues.is_sorted_by(|one, next| one.name < next.name));
    for environment in queues.iter().flat_map(|queue| &queue.environments) {
        assert!(environment.used_vcpus <= environment.max_vcpus);
        assert_eq!(environment.enabled, environment.max_vcpus > 0);
    }
    let (need, count) = (Need::new(2).with_gpus(1), queues.len());
    let selection = choose(queues, "*", &need, Order::Soonest(need.clone()));
    assert_eq!(selection.kept().len() + selection.dropped().len(), count);
}
