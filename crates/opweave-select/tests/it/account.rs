use opweave_select::{JobQueue, Need, Order, Select, choose, is_pattern, name_matches};

use crate::{c5, gpu_queue, hosts, names, p4d};

fn refusal(queues: Vec<JobQueue>, pattern: &str, need: Need) -> String {
    let selection = choose(queues, pattern, &need, Order::Name);
    selection.into_result().unwrap_err().to_string()
}

#[test]
fn patterns_cover_the_whole_name_and_mind_case() {
    let cases = [
        ("gpu-*", "gpu-", true),
        ("gpu", "gpu-a", false),
        ("*-a", "gpu-a", true),
        ("GPU-*", "gpu-a", false),
        ("gpu-?", "gpu-é", true),
        ("gpu-?", "gpu-", false),
        ("gpu-[ab]", "gpu-a", false),
        ("g.u", "gpu", false),
        ("", "gpu", false),
    ];
    for (pattern, name, matches) in cases {
        assert_eq!(name_matches(pattern)(name), matches, "{pattern} {name}");
    }
    assert!(is_pattern("a?") && is_pattern("*") && !is_pattern("a[b]"));
}

#[test]
fn the_account_names_each_stage() {
    let queues = vec![
        gpu_queue("other", 4, 0),
        gpu_queue("q-small", 1, 0),
        gpu_queue("q-mine", 4, 0),
        gpu_queue("q-kept", 4, 0).with_region("west"),
        gpu_queue("q-kept", 4, 0).with_region("east"),
    ];
    let selection = queues
        .explain()
        .get_matching("q-*")
        .filter_resource(&Need::new(2))
        .keep_if("it is mine", |queue| queue.name != "q-mine")
        .then("last", |mut queues| queues.split_off(1));
    assert_eq!(names(selection.kept()), ["q-kept"]);
    let dropped = selection.dropped().iter();
    let dropped: Vec<_> = dropped
        .map(|d| format!("{} {}: {}", d.stage, d.queue.name, d.reason))
        .collect();
    assert_eq!(
        dropped,
        [
            "get_matching other: the name does not match `q-*`",
            "filter_resource q-small: 2 × p4d.24xlarge is 192 vCPUs, and the limit is 96",
            "keep_if q-mine: it is mine",
            "last q-kept: `last` left it out",
        ]
    );
    assert_eq!(selection.dropped()[3].queue.region.as_deref(), Some("west"));
}

#[test]
fn a_refusal_has_a_reason_for_each_matching_queue() {
    let mut off = gpu_queue("q-off", 4, 0);
    off.enabled = false;
    let two = JobQueue::new("q-two")
        .with_environment(hosts("cpu", c5(), 4, 0))
        .with_environment(hosts("gpu", p4d(), 4, 0).disabled("it is\ninvalid"));
    let queues = vec![two, off, JobQueue::new("q-bare"), gpu_queue("z", 4, 0)];
    assert_eq!(
        refusal(queues, "q-*", Need::new(1).with_gpus(1)),
        "no queue can run this job
  q-bare: the queue has no environments
  q-off: the queue is disabled
  q-two: cpu: a replica needs 1 GPU, and the most is 0 (c5.4xlarge); gpu: it is invalid"
    );
}

#[test]
fn a_pattern_that_matches_nothing_gets_some_names() {
    let queues: Vec<_> = ('a'..='l').map(JobQueue::new).collect();
    assert_eq!(
        refusal(queues, "gpu-*", Need::new(1)),
        "no queue matches `gpu-*`\nhint: the queues are a, b, c, d, e, f, g, h, i, j and 2 more"
    );
    assert_eq!(refusal(vec![], "x", Need::new(1)), "no queue matches `x`");
}
