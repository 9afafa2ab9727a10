use opweave_select::{Environment, InstanceType, JobQueue, Need, Order, choose};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::objects::{ClusterQueue, Cohort};
use super::quota::Quotas;

const GPU: &str = "nvidia.com/gpu";

fn object<T: DeserializeOwned>(name: &str, spec: Value, status: Value) -> T {
    let object = json!({ "metadata": { "name": name }, "spec": spec, "status": status });
    serde_json::from_value(object).unwrap()
}

fn group(flavor: &str, resource: &str, mut quota: Value) -> Value {
    quota["name"] = json!(resource);
    json!({ "flavors": [{ "name": flavor, "resources": [quota] }] })
}

/// A cluster queue of a cohort, with CPUs in one group and GPUs in another.
fn pool(name: &str, gpus: Value, used_gpus: u32) -> ClusterQueue {
    let cpus = json!({ "nominalQuota": 100, "borrowingLimit": 0 });
    let groups = [group("any", "cpu", cpus), group("h100", GPU, gpus)];
    let used = json!({ "name": "h100", "resources": [{ "name": GPU, "total": used_gpus }] });
    object(
        name,
        json!({ "cohort": "team", "resourceGroups": groups, "namespaceSelector": {} }),
        json!({ "flavorsReservation": [used], "pendingWorkloads": 3 }),
    )
}

fn cohort(name: &str, parent: &str, gpus: Value) -> Cohort {
    let spec = json!({ "parentName": parent, "resourceGroups": [group("h100", GPU, gpus)] });
    object(name, spec, json!({}))
}

fn quotas<'a>(pools: impl Into<Vec<ClusterQueue>>) -> Quotas<'a> {
    Quotas {
        pools: Some(pools.into()),
        cohorts: Some(Vec::new()),
        gpu_resource: GPU,
        ..Quotas::default()
    }
}

fn described(quotas: &Quotas<'_>, pool: &str) -> JobQueue {
    quotas.queue(&object(pool, json!({ "clusterQueue": pool }), json!({})))
}

/// The queues that are kept for `need`, best first.
fn chosen(quotas: Quotas<'_>, need: &Need) -> Vec<String> {
    let quotas = Quotas {
        need: Some(need),
        ..quotas
    };
    let pools = quotas.pools.iter().flatten();
    let queues: Vec<_> = pools.map(|it| described(&quotas, it.name())).collect();
    let kept = choose(queues, "*", need, Order::Soonest(need.clone())).into_result();
    kept.into_iter().flatten().map(|it| it.name).collect()
}

#[test]
fn a_queue_counts_what_it_may_borrow() {
    let quotas = quotas([
        pool("ours", json!({ "nominalQuota": 8 }), 4),
        pool("idle", json!({ "nominalQuota": 16, "lendingLimit": 4 }), 0),
        pool("busy", json!({ "nominalQuota": 8 }), 10),
    ]);
    let queue = described(&quotas, "ours");
    // Of at most 8 + 4 + 8 GPUs, 4 + 4 - 2 are to be had.
    let host = InstanceType::new("h100", 100, 0)
        .with_gpus(20)
        .with_hosts(1);
    let expected = Environment::new("ours/h100", 100).with_shared(true);
    let expected = expected.with_used_gpus(14).with_instance_type(host);
    assert_eq!(
        (queue.environments, queue.waiting_jobs),
        (vec![expected], 3)
    );
}

#[test]
fn cohorts_hold_quota_and_nest() {
    let gpus_with = |team_limit: Value, top_parent| {
        let mut quotas = quotas([pool("ours", json!({ "nominalQuota": 0 }), 0)]);
        let team = json!({ "nominalQuota": 8, "borrowingLimit": team_limit });
        let other = json!({ "nominalQuota": 64, "lendingLimit": 4 });
        quotas.cohorts = Some(vec![
            cohort("team", "top", team),
            cohort("other", "top", other),
            cohort("top", top_parent, json!({ "nominalQuota": 16 })),
        ]);
        described(&quotas, "ours").environments[0].instance_types[0].gpus
    };
    assert_eq!(gpus_with(json!(null), ""), 8 + 16 + 4);
    assert_eq!(gpus_with(json!(2), ""), 8 + 2);
    assert!(gpus_with(json!(null), "team") >= 8, "a circle has no end");
}

#[test]
fn cohorts_that_cannot_be_read_rule_nothing_out() {
    let small = || quotas([pool("ours", json!({ "nominalQuota": 0 }), 0)]);
    let blind = || Quotas {
        cohorts: None,
        ..small()
    };
    let need = Need::new(1).with_gpus(8);
    assert_eq!(chosen(small(), &need), [""; 0]);
    assert_eq!(chosen(blind(), &need), ["ours"]);
    assert_eq!(chosen(blind(), &need.with_instance_type("p5")), ["ours"]);
}

#[test]
fn a_resource_without_a_quota_rules_no_queue_out() {
    let pools = || {
        [8, 16].map(|gpus| {
            let quota = json!({ "nominalQuota": gpus, "borrowingLimit": 0 });
            pool(&format!("gpu-{gpus}"), quota, 0)
        })
    };
    let need = |gpus| Need::new(1).with_gpus(gpus).with_device("efa", 32);
    assert_eq!(chosen(quotas(pools()), &need(16)), ["gpu-16"]);

    // Where another queue has a quota of it, that one comes first.
    let mut pools = pools();
    let efa = group(
        "any",
        "vpc.amazonaws.com/efa",
        json!({ "nominalQuota": 32 }),
    );
    (pools[1].spec.resource_groups).push(serde_json::from_value(efa).unwrap());
    assert_eq!(chosen(quotas(pools), &need(8)), ["gpu-16", "gpu-8"]);
}

#[test]
fn an_instance_type_is_ruled_out_only_by_a_flavors_label() {
    let with_label = |key: &str| Quotas {
        flavors: vec![object(
            "h100",
            json!({ "nodeLabels": { key: "p5" } }),
            json!({}),
        )],
        ..quotas([pool("ours", json!({ "nominalQuota": 8 }), 0)])
    };
    let need = |name, gpus| Need::new(1).with_gpus(gpus).with_instance_type(name);
    let typed = "node.kubernetes.io/instance-type";
    for (key, need, count) in [
        (typed, need("p5", 8), 1),
        (typed, need("g6", 8), 0),
        (typed, need("p5", 8).and(need("m7", 0)), 1),
        ("pool", need("g6", 8), 1),
        ("pool", need("g6", 9), 0),
    ] {
        assert_eq!(chosen(with_label(key), &need).len(), count, "{need:?}");
    }
}

#[test]
fn a_queue_on_hold_or_without_quota_is_disabled() {
    let quotas = quotas([pool("ours", json!({ "nominalQuota": 8 }), 0)]);
    let is_enabled = |pool, policy| {
        let spec = json!({ "clusterQueue": pool, "stopPolicy": policy });
        quotas.queue(&object("local", spec, json!({}))).enabled
    };
    assert!(is_enabled("ours", "None"));
    assert!(!is_enabled("ours", "Hold"));
    assert!(!is_enabled("gone", "None"));
}
