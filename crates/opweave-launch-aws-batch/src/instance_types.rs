//! What the names in a compute environment's `instanceTypes` stand for.
//!
//! The table resolves sizes, families (without their bare-metal sizes) and the bundles `optimal`,
//! `default_x86_64` and `default_arm64`. It does not know which sizes a region offers. `g5g` counts
//! as having no GPUs, since Batch has no NVIDIA image for Graviton. So do `g6f` and `gr6f`, which
//! have only a part of one.
//!
//! `cargo xtask instance-types FILE...` regenerates the table from the output of `aws ec2
//! describe-instance-types`. The present one is made from the copies of that output in moto 5.0.20
//! and 5.2.7.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use opweave_select::InstanceType;

/// What is left for jobs beside the kernel and the ECS agent. AWS publishes no figure; a
/// trn1.32xlarge has been seen to offer 96.9% and an m4.large 97.5%.
const USABLE_PERCENT: u64 = 96;

const X86_BUNDLE: &[&str] = &["m6i", "c6i", "r6i", "c7i"];
const ARM_BUNDLE: &[&str] = &["m6g", "c6g", "r6g", "c7g"];

static TABLE: LazyLock<Vec<InstanceType>> = LazyLock::new(|| {
    let rows = include_str!("instance_types.tsv").lines();
    rows.filter_map(parse).collect()
});

/// The types that `names` stand for, smallest first, and the names that are unknown. The types in
/// `extra` add to the table, and replace those of the same name.
pub(crate) fn resolve(
    names: &[String],
    extra: &[InstanceType],
) -> (Vec<InstanceType>, Vec<String>) {
    let (mut known, mut unknown) = (BTreeMap::new(), Vec::new());
    for name in names {
        let hosts = TABLE.iter().chain(extra);
        let mut hosts = hosts.filter(|host| covers(name, &host.name)).peekable();
        if hosts.peek().is_none() {
            unknown.push(name.clone());
        }
        known.extend(hosts.map(|host| (&host.name, host)));
    }
    let mut known: Vec<_> = known.into_values().cloned().collect();
    known.sort_by_key(|host| (host.vcpus, host.gpus, host.memory_mib));
    (known, unknown)
}

/// Whether a size, family or bundle includes the type called `full`.
fn covers(name: &str, full: &str) -> bool {
    let (family, size) = full.split_once('.').unwrap_or((full, ""));
    let in_family = match name {
        "optimal" | "default_x86_64" => X86_BUNDLE.contains(&family),
        "default_arm64" => ARM_BUNDLE.contains(&family),
        _ => name == family,
    };
    // Batch starts a bare-metal instance only where that size is named.
    name == full || (in_family && !size.starts_with("metal"))
}

fn parse(row: &str) -> Option<InstanceType> {
    let (name, numbers) = row.split_once('\t')?;
    let numbers: Option<Vec<u64>> = numbers.split('\t').map(|n| n.parse().ok()).collect();
    let [vcpus, nominal_mib, gpus, neuron, efa] = numbers?.try_into().ok()?;
    let host = InstanceType::new(name, vcpus, nominal_mib * USABLE_PERCENT / 100).with_gpus(gpus);
    let devices = [("neuron", neuron), ("efa", efa)].into_iter();
    let devices = devices.filter(|&(_, count)| count > 0);
    Some(devices.fold(host, |host, (name, count)| host.with_device(name, count)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(name: &str) -> Vec<String> {
        let (known, _) = resolve(&[name.to_owned()], &[]);
        known.into_iter().map(|host| host.name).collect()
    }

    #[test]
    fn every_row_of_the_table_is_read() {
        let rows = include_str!("instance_types.tsv").lines();
        assert_eq!(TABLE.len(), rows.filter(|r| !r.starts_with('#')).count());
        let trn1 = InstanceType::new("trn1.32xlarge", 128, 503_316)
            .with_device("neuron", 16)
            .with_device("efa", 8);
        assert!(TABLE.contains(&trn1));
    }

    #[test]
    fn a_family_ends_at_the_dot_and_has_no_bare_metal() {
        assert_eq!(names("p3"), ["p3.2xlarge", "p3.8xlarge", "p3.16xlarge"]);
        assert!(!names("c5").contains(&"c5.metal".to_owned()));
        assert_eq!(names("c5.metal"), ["c5.metal"]);
    }

    #[test]
    fn bundles_are_families_without_gpus() {
        assert_eq!(names("optimal"), names("default_x86_64"));
        assert!(names("optimal").contains(&"r6i.8xlarge".to_owned()));
        let (arm, _) = resolve(&["default_arm64".to_owned()], &[]);
        assert!(!arm.is_empty() && arm.iter().all(|host| host.gpus == 0));
    }

    #[test]
    fn settings_extend_and_correct_the_table() {
        let extra = [
            InstanceType::new("p99.large", 2, 1000),
            InstanceType::new("trn1.32xlarge", 128, 507_821),
        ];
        let asked = ["p99", "trn1.32xlarge", "q1"].map(str::to_owned);
        assert_eq!(resolve(&asked, &extra), (extra.to_vec(), vec!["q1".into()]));
    }
}
