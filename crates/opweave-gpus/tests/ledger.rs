//! The ledger, with ids that stand in for devices.

use std::collections::BTreeSet;
use std::future::ready;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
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
    let first = ledger.take("first", 4).unwrap();
    ledger.free("first").unwrap();
    let _second = ledger.take("second", 4).unwrap();
    ledger.free("first").unwrap();
    drop(first);
    assert!(matches!(ledger.take("third", 1), Err(Error::Busy { .. })));
}

#[test]
fn a_holder_that_has_gone_gives_its_gpus_back_unless_they_are_pinned() {
    let (_dir, ledger) = four_gpus();
    let container = ledger.take("container", 2).unwrap();
    ledger.pin(&container).unwrap();

    drop((container, ledger.take("process", 2).unwrap()));
    assert_eq!(ledger.holders().unwrap(), ["container"]);
    assert_eq!(ledger.take("next", 2).unwrap().gpus(), ["2", "3"]);
}

#[test]
fn views_of_different_gpus_share_one_ledger() {
    let (dir, ledger) = four_gpus();
    let _held = Ledger::new(dir.path(), ["1", "1", "0"])
        .take("narrow", 2)
        .unwrap();
    assert_eq!(ledger.take("wide", 2).unwrap().gpus(), ["2", "3"]);
}

#[test]
fn no_gpu_goes_to_two_of_many_who_ask_at_once() {
    let (_dir, ledger) = four_gpus();
    let won: Vec<Allocation> = thread::scope(|scope| {
        let askers: Vec<_> = (0..16)
            .map(|_| scope.spawn(|| ledger.take("asker", 1).ok()))
            .collect();
        askers
            .into_iter()
            .filter_map(|asker| asker.join().unwrap())
            .collect()
    });
    let distinct: BTreeSet<_> = won.iter().flat_map(Allocation::gpus).collect();
    assert_eq!((won.len(), distinct.len()), (4, 4));
}

#[test]
fn only_what_is_pinned_for_an_owner_that_has_ended_is_reclaimed() {
    let (_dir, ledger) = four_gpus();
    let _process = ledger.take("process", 1).unwrap();
    for owner in ["ended", "running"] {
        ledger.pin(&ledger.take(owner, 1).unwrap()).unwrap();
    }
    let reclaiming = pin!(ledger.reclaim(|owner| ready(owner != "running")));
    let outcome = reclaiming.poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(outcome, Poll::Ready(Ok(()))));
    assert_eq!(ledger.holders().unwrap(), ["process", "running"]);
}

#[test]
fn what_a_killed_writer_has_left_is_cleared_away() {
    let (dir, ledger) = four_gpus();
    let _first = ledger.take("first", 1).unwrap();
    let host = std::fs::read_dir(dir.path().join("gpus")).unwrap().next();
    let draft = host.unwrap().unwrap().path().join("ledger.draft");
    std::fs::write(&draft, "{".repeat(9_999)).unwrap();
    let _second = ledger.take("second", 1).unwrap();
    assert_eq!(ledger.holders().unwrap(), ["first", "second"]);
    assert!(!draft.exists());
}

#[test]
fn a_ledger_that_cannot_be_read_hands_out_nothing_and_says_what_to_do() {
    let (dir, ledger) = four_gpus();
    ledger.take("first", 1).unwrap();
    let host = std::fs::read_dir(dir.path().join("gpus")).unwrap().next();
    let file = host.unwrap().unwrap().path().join("ledger.json");
    for (text, hint) in [(r#"{"version": 2}"#, "upgrade"), ("{", "delete it")] {
        std::fs::write(&file, text).unwrap();
        let error = ledger.take("next", 1).unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}
