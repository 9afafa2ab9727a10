use std::sync::Arc;

use opweave_conformance::Feature;
use serde_json::json;

use crate::world::{World, suite};

#[tokio::test]
async fn the_launcher_conforms_while_throttled() {
    let world = Arc::new(World::new());
    world.aws.state().throttle_every = Some(7);
    // The cases with code are in the `moto` suite, which has a bucket.
    let report = suite(&world, json!({})).without(Feature::Code).run().await;
    println!("{report}");
    assert!(report.passed(), "{:?}", report.failures());
    assert_eq!(world.aws.state().overlaps, 0);
}
