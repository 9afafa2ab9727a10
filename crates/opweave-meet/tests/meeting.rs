//! Ranks as threads, meeting on loopback as processes would.

#![allow(clippy::unwrap_used)]

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use opweave_exec_error::{Error, ErrorKind};
use opweave_meet::{Meeting, Settings};

const AGES: Duration = Duration::from_secs(120);

/// A job's environment.
#[derive(Clone)]
struct Env(Vec<(&'static str, String)>);

impl Env {
    /// A job with ports of its own.
    fn new(size: usize) -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(0);
        let port = 1024 + (std::process::id() % 3000) as u16 * 20 + NEXT.fetch_add(1, Relaxed);
        let env = Self(Vec::new())
            .with("WORLD_SIZE", size)
            .with("MASTER_ADDR", "127.0.0.1")
            .with("MASTER_PORT", port);
        env.with("OPWEAVE_JOB_ID", std::process::id())
            .with("OPWEAVE_JOB_TOKEN", "secret")
            .with("OPWEAVE_JOIN_TIMEOUT", "2m")
    }

    /// The same, on a named port, which is returned too.
    fn on_one_port(size: usize) -> (Self, u16) {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        (Self::new(size).with("OPWEAVE_PORT", port), port)
    }

    fn with(&self, name: &'static str, value: impl ToString) -> Self {
        Self([&[(name, value.to_string())], &self.0[..]].concat())
    }

    fn settings(&self) -> Result<Settings, Error> {
        Settings::from_vars(|name| {
            self.0
                .iter()
                .find(|(known, _)| *known == name)
                .map(|(_, value)| value.clone())
        })
    }

    fn start(&self, rank: usize) -> JoinHandle<Result<Meeting, Error>> {
        let settings = self.with("RANK", rank).settings().unwrap();
        thread::spawn(move || Meeting::join(settings, &|| false))
    }
}

fn met(rank: JoinHandle<Result<Meeting, Error>>) -> Meeting {
    rank.join().unwrap().unwrap()
}

#[track_caller]
fn assert_fails(rank: JoinHandle<Result<Meeting, Error>>, part: &str) -> ErrorKind {
    let error = rank.join().unwrap().unwrap_err();
    assert!(
        error.to_string().contains(part),
        "{part:?} is not in: {error}"
    );
    error.kind()
}

fn connect(port: u16) -> TcpStream {
    loop {
        match TcpStream::connect(("127.0.0.1", port)) {
            Ok(stream) if stream.local_addr().unwrap().port() != port => return stream,
            _ => thread::sleep(Duration::from_millis(2)),
        }
    }
}

fn assert_can_talk(from: &Meeting, to: &Meeting) {
    from.send(to.rank(), 5, b"hi").unwrap();
    assert_eq!(to.receive(from.rank(), 5, AGES).unwrap().unwrap(), b"hi");
}

#[test]
fn ranks_meet_in_any_start_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let env = Env::new(3);
        let start = |rank| (env.start(rank), thread::sleep(Duration::from_millis(30))).0;
        let ranks = order.map(start).map(met);
        for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 1), (0, 2), (2, 0)] {
            assert_can_talk(&ranks[from], &ranks[to]);
        }
    }
}

#[test]
fn two_jobs_with_the_same_ports_keep_apart() {
    let first = Env::new(2);
    let second = first.with("OPWEAVE_JOB_ID", "the neighbour");
    let ranks = [
        second.start(1),
        first.start(0),
        second.start(0),
        first.start(1),
    ]
    .map(met);
    assert_can_talk(&ranks[1], &ranks[3]);
    assert_can_talk(&ranks[2], &ranks[0]);
}

#[test]
fn the_deadline_names_who_is_missing_whichever_rank_it_strikes() {
    for impatient in [0, 2] {
        let env = Env::new(4);
        let start = |rank| {
            env.with(
                "OPWEAVE_JOIN_TIMEOUT",
                if rank == impatient { "3s" } else { "2m" },
            )
            .start(rank)
        };
        for rank in [0, 2].map(start) {
            assert_fails(rank, "did not meet within 3s: rank 1, rank 3 are missing");
        }
    }
    let alone = Env::new(2).with("OPWEAVE_JOIN_TIMEOUT", "100ms").start(1);
    assert_eq!(
        assert_fails(alone, "rank 0 is missing from 127.0.0.1, ports"),
        ErrorKind::Join
    );
}

#[test]
fn strangers_are_refused_by_name_and_the_job_goes_on() {
    let (env, port) = Env::on_one_port(3);
    let host = env.start(0);
    let refused = [
        (
            env.with("OPWEAVE_JOB_TOKEN", "guess").start(1),
            "rank 1 does not hold this job's token",
        ),
        (
            env.with("OPWEAVE_JOB_TOKEN", "").start(2),
            "rank 2 does not hold this job's token",
        ),
        (
            env.with("WORLD_SIZE", 9).start(8),
            "rank 8 has WORLD_SIZE 9, but rank 0 has 3",
        ),
    ];
    for (rank, message) in refused {
        assert_eq!(assert_fails(rank, message), ErrorKind::Join);
    }
    connect(port).write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _ = connect(port).write_all(&[b"opweave\0", &[0xff; 4000][..]].concat());
    let _silent: Vec<_> = (0..100).map(|_| connect(port)).collect();

    let ranks = [env.start(1), env.start(2), host].map(met);
    assert_fails(env.start(1), "rank 1 has already joined");
    assert_can_talk(&ranks[0], &ranks[1]);
    assert_can_talk(&ranks[0], &ranks[2]);
}

#[test]
fn another_protocol_version_is_refused_by_name() {
    let (env, port) = Env::on_one_port(2);
    let host = env.start(0);
    // Stands between rank 1 and rank 0, and raises the version in rank 1's hello.
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut to_host = connect(port);
    let newer = env
        .with("OPWEAVE_PORT", relay.local_addr().unwrap().port())
        .start(1);
    let (mut from_caller, mut hello) = (relay.accept().unwrap().0, [0; 84]);
    from_caller.read_exact(&mut hello).unwrap();
    hello[40] = 99;
    to_host.write_all(&hello).unwrap();
    std::io::copy(&mut to_host, &mut from_caller).unwrap();
    assert_fails(
        newer,
        "rank 1 speaks protocol version 99, but this job speaks version 2",
    );
    assert_can_talk(&met(env.start(1)), &met(host));
}

#[test]
fn a_rank_that_leaves_troubles_only_those_who_wait_for_it() {
    let mut ranks = Meeting::on_loopback(3).unwrap();
    ranks[0].send(1, 1, b"last words").unwrap();
    drop(ranks.remove(0));
    assert_eq!(
        ranks[0].receive(0, 1, AGES).unwrap().unwrap(),
        b"last words"
    );
    let error = ranks[0].receive(0, 1, AGES).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Closed, Some(0)));
    assert_can_talk(&ranks[0], &ranks[1]);
    assert!(ranks.iter().all(|rank| rank.check().is_ok()));
}

#[test]
fn an_abort_reaches_every_rank_and_the_first_cause_stays() {
    let ranks = Meeting::on_loopback(3).unwrap();
    ranks[2].abort(2, Error::usage("out of cheese").with_hint("buy more"));
    let error = ranks[1].receive(0, 1, AGES).unwrap_err();
    assert_eq!(
        (error.kind(), error.rank(), error.message()),
        (ErrorKind::Lost, Some(2), "out of cheese")
    );
    assert_eq!(error.hint(), Some("buy more"));
    let first = ranks[1].abort(1, Error::lost("fallout"));
    assert_eq!(first.message(), "out of cheese");
}

#[test]
fn streams_and_answers_find_their_rank() {
    let ranks = Meeting::on_loopback(3).unwrap();
    [7, 8].into_iter().for_each(|label| {
        ranks[1]
            .connect(2, label)
            .unwrap()
            .write_all(&[label as u8])
            .unwrap()
    });
    let mut byte = [0];
    ranks[2]
        .accept(1, 8, AGES)
        .unwrap()
        .unwrap()
        .read_exact(&mut byte)
        .unwrap();
    assert_eq!(byte, [8]);

    for (number, rank) in (0..).zip(&ranks) {
        rank.respond_with(move |question| vec![question[0] + number]);
    }
    assert_eq!(
        ranks[1].ask(&[2, 1, 0], &[10], AGES),
        [Some(vec![12]), Some(vec![11]), Some(vec![10])]
    );
    assert_eq!(
        ranks[1].send(3, 0, &[]).unwrap_err().kind(),
        ErrorKind::Usage
    );
}

#[test]
fn ranks_that_send_each_other_more_than_a_socket_holds_keep_reading() {
    const LONG: usize = 24 << 20;
    let ranks = Meeting::on_loopback(2).unwrap();
    // Both reading threads are to answer at the same time, while neither reads.
    let both_asked = Arc::new(Barrier::new(2));
    for rank in &ranks {
        let both_asked = Arc::clone(&both_asked);
        rank.respond_with(move |_| (both_asked.wait(), vec![1; LONG]).1);
    }
    thread::scope(|scope| {
        for rank in &ranks {
            scope.spawn(move || {
                let other = 1 - rank.rank();
                let answer = rank.ask(&[other], b"?", AGES).remove(0);
                assert_eq!(answer.unwrap().len(), LONG);
                rank.send(other, 0, &vec![2; LONG]).unwrap();
                assert!(rank.receive(other, 0, AGES).unwrap() == Some(vec![2; LONG]));
            });
        }
    });
}

#[test]
fn a_message_past_the_limit_is_refused_and_the_job_goes_on() {
    let ranks = Meeting::on_loopback(2).unwrap();
    let error = ranks[0].send(1, 0, &vec![0; (64 << 20) + 1]).unwrap_err();
    assert!(error.to_string().contains("limit of 64 MiB"), "{error}");
    assert_can_talk(&ranks[0], &ranks[1]);
}

#[test]
fn a_stream_is_there_even_if_its_rank_leaves_at_once() {
    for _ in 0..200 {
        let mut ranks = Meeting::on_loopback(2).unwrap();
        let quick = ranks.remove(1);
        let leaving = thread::spawn(move || drop(quick.connect(0, 1).unwrap()));
        assert!(ranks[0].accept(1, 1, AGES).unwrap().is_some());
        leaving.join().unwrap();
    }
}

#[test]
fn both_ends_of_a_stream_probe_it_while_it_is_idle() {
    let ranks = Meeting::on_loopback(2).unwrap();
    for end in [
        ranks[1].connect(0, 1).unwrap(),
        ranks[0].accept(1, 1, AGES).unwrap().unwrap(),
    ] {
        assert!(socket2::SockRef::from(&end).keepalive().unwrap());
    }
}

#[test]
fn a_local_job_listens_on_loopback_only() {
    let (env, port) = Env::on_one_port(2);
    // As torchrun names the host of a job on one machine.
    let env = env
        .with("MASTER_ADDR", "some-host-name")
        .with("LOCAL_WORLD_SIZE", 2)
        .with("OPWEAVE_JOB_TOKEN", "");
    let ranks = [env.start(0), env.start(1)].map(met);
    // Every address of 127/8 is this machine, so one that listens on all would answer here.
    assert!(TcpStream::connect(("127.0.0.2", port)).is_err());
    assert_eq!(ranks[0].warning(), None);
}

#[test]
fn a_rank_that_has_responded_knows_that_the_job_is_over() {
    for _ in 0..20 {
        // Ranks 1 to 3 have no connections to each other.
        let ranks = Meeting::on_loopback(4).unwrap();
        ranks[1].abort(1, Error::lost("as planned"));
        assert!(
            ranks[1]
                .ask(&[0, 2, 3], &[], AGES)
                .iter()
                .all(Option::is_some)
        );
        assert!(ranks.iter().all(|rank| rank.check().is_err()));
    }
}

#[test]
fn joining_can_be_interrupted() {
    for rank in 0..2 {
        let settings = Env::new(2).with("RANK", rank).settings().unwrap();
        assert_eq!(
            Meeting::join(settings, &|| true).unwrap_err().kind(),
            ErrorKind::Interrupted
        );
    }
}

#[test]
fn a_bad_environment_is_refused_by_name() {
    let env = Env::new(2).with("RANK", 0);
    assert!(!format!("{:?}", env.settings().unwrap()).contains("secret"));
    for (name, value, message) in [
        ("RANK", "", "RANK is not set"),
        ("RANK", "2", "RANK is 2, but must be below WORLD_SIZE"),
        ("RANK", "-1", "RANK is \"-1\", which is not a rank"),
        ("WORLD_SIZE", "0", "WORLD_SIZE is 0"),
        ("WORLD_SIZE", "99999999", "1 to 65536 ranks"),
        ("MASTER_PORT", "70000", "MASTER_PORT is \"70000\""),
        ("OPWEAVE_PORT", "0", "OPWEAVE_PORT is \"0\""),
        ("OPWEAVE_JOIN_TIMEOUT", "soon", "not a time such as 30s"),
    ] {
        let error = env.with(name, value).settings().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Usage && error.to_string().contains(message),
            "{error}"
        );
    }
}
