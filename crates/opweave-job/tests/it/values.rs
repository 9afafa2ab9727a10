use std::time::Duration;

use opweave_job::{JobId, JobSpec, Reason, Size, State, Status, parse_duration};
use proptest::prelude::*;

#[test]
fn sizes_in_every_spelling() {
    let sizes = [
        ("1Gi", 1 << 30),
        ("1 gib", 1 << 30),
        ("1G", 1_000_000_000),
        ("1 gb", 1_000_000_000),
        ("1.5KiB", 1536),
        (".5k", 500),
        ("7B", 7),
        ("4.1GB", 4_100_000_000),
        (" 2TI ", 2 << 40),
    ];
    for (text, bytes) in sizes {
        assert_eq!(text.parse(), Ok(Size::from_bytes(bytes)), "{text}");
    }
    for text in [
        "",
        "16",
        "GiB",
        "-1G",
        "1,5G",
        "1.2.3G",
        "1 bit",
        "1e3M",
        "99999999P",
        "1ÏB",
    ] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
    assert_eq!(Size::from_bytes(1_000_000_000).mib(), 954);
}

#[test]
fn times_in_every_spelling() {
    let times = [
        ("90", 90_000),
        ("0", 0),
        ("0.5", 500),
        ("1.5h", 5_400_000),
        ("1h 30m", 5_400_000),
        ("10 min", 600_000),
        ("12H", 43_200_000),
        ("250ms", 250),
        ("12:00:00", 43_200_000),
        ("1-00:00:01", 86_401_000),
    ];
    for (text, millis) in times {
        assert_eq!(
            parse_duration(text),
            Ok(Duration::from_millis(millis)),
            "{text}"
        );
    }
    for text in [
        "",
        "10M",
        "-1s",
        "12:30",
        "1:2:3:4",
        "-1:00:00",
        "soon",
        "101years",
        "99999999999999999999s",
    ] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn an_id_cannot_name_a_path() {
    for text in [
        "local://..",
        "local://../a",
        "local://a/b/c",
        "local://",
        "://a",
        "local:/a",
        "local://A",
        "a/b://c",
    ] {
        assert!(text.parse::<JobId>().is_err(), "{text}");
    }
    let id: JobId = "aws-batch://us-east-1/train-7f3k2".parse().unwrap();
    assert_eq!(
        (id.backend(), id.scope(), id.slug()),
        ("aws-batch", Some("us-east-1"), "train-7f3k2")
    );
}

#[test]
fn a_status_has_the_documented_keys_and_codes() {
    let text = r#"{"id":"local://train-7f3k2","name":"train","queue":"local","attempt":1,"state":"failed","reason":"exited","exit_code":3,"failed_rank":2,"message":"rank 2 exited with 3"}"#;
    let mut status: Status = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::to_string(&status).unwrap(), text);

    let endings = [
        (State::Running, None, None, None, 127),
        (State::Succeeded, None, Some(0), Some(0), 0),
        (State::Cancelled, None, None, Some(130), 9),
        (State::Failed, Some(Reason::Exited), Some(3), Some(3), 1),
        (State::Failed, Some(Reason::Exited), Some(256), Some(1), 1),
        (State::Failed, Some(Reason::Preempted), Some(0), Some(1), 1),
        (
            State::Failed,
            Some(Reason::TimedOut),
            Some(143),
            Some(124),
            1,
        ),
        (
            State::Failed,
            Some(Reason::NeverStarted),
            Some(127),
            Some(1),
            101,
        ),
    ];
    for (state, reason, code, exit, nvflare) in endings {
        (status.state, status.reason, status.exit_code) = (state, reason, code);
        assert_eq!(
            (status.process_exit_code(), status.nvflare_return_code()),
            (exit, nvflare)
        );
    }
}

proptest! {
    #[test]
    fn any_name_gives_a_valid_id(name in ".{0,80}|[-a1 ]{0,80}") {
        let id = JobId::generate("local", None, &name).unwrap();
        prop_assert_eq!(id.to_string().parse(), Ok(id));
    }

    #[test]
    fn stored_sizes_and_times_read_back_exactly(bytes: u64, shift in 0..60u32, nanos in 0..3_000_000_000_000_000_000u64) {
        let size = Size::from_bytes(bytes << shift);
        prop_assert_eq!(size.to_string().parse(), Ok(size));
        let job = JobSpec::default().timeout(Duration::from_nanos(nanos >> shift));
        prop_assert_eq!(serde_json::from_str::<JobSpec>(&serde_json::to_string(&job).unwrap()).unwrap(), job);
    }
}
