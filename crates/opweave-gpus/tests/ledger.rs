//! The ledger, with ids that stand in for devices.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use opweave_gpus::{Allocation, Error, Ledger};
use tempfile::TempDir;

const LONG: Duration = Duration::from_secs(3_600);

fn four_gpus() -> (TempDir, Ledger) {
    let dir = TempDir::new().expect("a temporary folder");
    let ledger = Ledger::new(dir.path(), ["0", "1", "2", "3"]);
    (dir, ledger)
}

fn take(ledger: &Ledger, owner: &str, count: usize) -> Result<Allocation, Error> {
    ledger.allocate(ledger.reserve(owner, count, LONG)?)
}

#[test]
fn a_reservation_holds_gpus_until_it_expires() {
    let (_dir, ledger) = four_gpus();
    let expired = ledger.reserve("slow", 4, Duration::ZERO).unwrap();
    let _held = ledger.reserve("quick", 3, LONG).unwrap();
    assert!(matches!(ledger.allocate(expired), Err(Error::Expired)));
    let busy = ledger.reserve("third", 2, LONG).unwrap_err();
    assert_eq!(
        busy.to_string(),
        "waiting for 2 of this host's GPUs: 1 free, the rest held by quick"
    );
    assert!(matches!(
        ledger.reserve("huge", 5, LONG),
        Err(Error::TooFew { present: 4, .. })
    ));
}

#[test]
fn freeing_twice_does_not_free_the_next_holders_gpus() {
    let (_dir, ledger) = four_gpus();
    let first = take(&ledger, "first", 4).unwrap();
    ledger.free("first").unwrap();
    let _second = take(&ledger, "second", 4).unwrap();
    ledger.free("first").unwrap();
    drop(first);
    assert!(matches!(take(&ledger, "third", 1), Err(Error::Busy { .. })));
}

#[test]
fn a_holder_that_has_gone_gives_its_gpus_back_unless_they_are_pinned() {
    let (_dir, ledger) = four_gpus();
    let container = take(&ledger, "container", 2).unwrap();
    ledger.pin(&container).unwrap();
    assert!(!ledger.holders().unwrap()[0].orphaned);
    drop((container, take(&ledger, "process", 2).unwrap()));
    let holders = ledger.holders().unwrap();
    assert_eq!(
        holders
            .iter()
            .map(|holder| (holder.owner.as_str(), holder.orphaned))
            .collect::<Vec<_>>(),
        [("container", true)]
    );
    assert_eq!(take(&ledger, "next", 2).unwrap().gpus(), ["2", "3"]);
}

#[test]
fn views_of_different_gpus_share_one_ledger() {
    let (dir, ledger) = four_gpus();
    let _held = take(&Ledger::new(dir.path(), ["1", "1", "0"]), "narrow", 2).unwrap();
    assert_eq!(take(&ledger, "wide", 2).unwrap().gpus(), ["2", "3"]);
}

#[test]
fn no_gpu_goes_to_two_of_many_who_ask_at_once() {
    let (_dir, ledger) = four_gpus();
    let won: Vec<Allocation> = thread::scope(|scope| {
        let askers: Vec<_> = (0..16)
            .map(|_| scope.spawn(|| take(&ledger, "asker", 1).ok()))
            .collect();
        askers
            .into_iter()
            .filter_map(|asker| asker.join().unwrap())
            .collect()
    });
    let distinct: BTreeSet<_> = won.iter().flat_map(Allocation::gpus).collect();
    assert_eq!((won.len(), distinct.len()), (4, 4));
}
