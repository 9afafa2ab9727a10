use std::collections::BTreeSet;

use opweave_conformance::{Feature, Suite};
use opweave_job::Config;
use opweave_launch_kubernetes::KubernetesLauncher;
use serde_json::Value;

use crate::world::{World, documented_role, objects, until, variable};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kubernetes"]
async fn conforms_under_the_smallest_role() {
    let world = World::new().await;
    world.apply(&world.granting(1)).await;
    world.apply(&world.granting(2)).await;
    let table = format!("[kubernetes]\nkubeconfig = {:?}", world.kubeconfig());
    let settings = opweave_text::Source::from_bytes("opweave.toml", table).unwrap();

    let report = Suite::new(KubernetesLauncher::new(), world.dir.path().join("suite"))
        .config(Config::default().then_file(&settings).unwrap())
        .adapt(|job| {
            for role in &mut job.roles {
                role.image = Some(variable("TEST_K8S_IMAGE"));
            }
        })
        .without(Feature::SeparateStreams)
        // Only for CRLF, which the runtime turns into LF.
        .without(Feature::BinaryLogs)
        .leftovers(|id| async move {
            let selector = format!("-l opweave/job={}", id.slug());
            objects(id.scope().unwrap(), &selector).await
        })
        .at_once(6)
        .run()
        .await;
    println!("{report}");
    assert!(report.passed());
    until(async || world.objects().await, Vec::is_empty).await;

    let calls = world.calls();
    let used = calls.iter().map(|call| {
        let object = &call["objectRef"];
        let parts = [&object["resource"], &object["subresource"]];
        let resource: Vec<_> = parts.into_iter().filter_map(Value::as_str).collect();
        format!("{} {}", call["verb"].as_str().unwrap(), resource.join("/"))
    });
    let mut granted = BTreeSet::new();
    let roles = [0, 1, 2].map(|index| documented_role(index).1);
    for rule in roles.iter().flat_map(|it| it["rules"].as_array().unwrap()) {
        let words = |key: &str| rule[key].as_array().unwrap().iter().flat_map(Value::as_str);
        for verb in words("verbs") {
            granted.extend(words("resources").map(|resource| format!("{verb} {resource}")));
        }
    }
    // From Kubernetes 1.35 on, it is checked beside `get`.
    granted.remove("create pods/exec");
    assert_eq!(used.collect::<BTreeSet<_>>(), granted);
}
