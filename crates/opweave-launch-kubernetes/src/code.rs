//! A job's archive on the cluster: in ConfigMaps that are named by its content.
//!
//! Each Job that mounts them is one of their owners, so the cluster deletes them with the last.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use opweave_backend::{CONTAINER_CODE, Code, Error, ErrorKind, Launch, Result, size};
use serde_json::{Value, json};

use crate::cluster::Api;
use crate::marks;

/// A ConfigMap holds 1 MiB, and every one stays in the memory of the cluster's control plane.
const PART_BYTES: u64 = 1 << 20;
pub(crate) const MAX_BYTES: u64 = 8 * PART_BYTES;

pub(crate) const NAME_PREFIX: &str = "opweave-code-";
/// Holds the link to an archive that is in a bucket instead.
pub(crate) const URL_VAR: &str = "OPWEAVE_CODE_URL";

fn names(code: &Code) -> Vec<String> {
    let bytes = Some(code.archive.bytes).filter(|&bytes| bytes <= MAX_BYTES);
    let name = |part| format!("{NAME_PREFIX}{}-{part}", code.archive.digest);
    (0..bytes.unwrap_or(0).div_ceil(PART_BYTES))
        .map(name)
        .collect()
}

/// The volumes for the archive and for the workers' copy, each with its mount.
pub(crate) fn volumes(code: &Code) -> Vec<(Value, Value)> {
    let part = |name| json!({ "configMap": { "name": name } });
    let parts = Vec::from_iter(names(code).into_iter().map(part));
    let archive = (!parts.is_empty()).then(|| {
        (
            json!({ "name": "opweave-archive", "projected": { "sources": parts } }),
            json!({ "name": "opweave-archive", "mountPath": "/.opweave-archive" }),
        )
    });
    // A volume with no source is an empty folder.
    let copy = (
        json!({ "name": "opweave-code" }),
        json!({ "name": "opweave-code", "mountPath": CONTAINER_CODE }),
    );
    [copy].into_iter().chain(archive).collect()
}

/// Adds `owner` to each part, and sends only those that the namespace lacks.
pub(crate) async fn upload(api: &Api, code: &Code, owner: &Value, launch: &Launch) -> Result<()> {
    let names = names(code);
    if names.is_empty() {
        return Ok(());
    }
    let unreadable = |cause| Error::cannot(format_args!("read {}", code.path.display()), cause);
    let bytes = tokio::fs::read(&code.path).await.map_err(unreadable)?;
    let parts = names.iter().zip(bytes.chunks(PART_BYTES as usize));
    let sent = async {
        for (index, (name, part)) in (0..).zip(parts) {
            // Another launch may make it, and the cluster delete it, at any moment.
            while !api.add_owner::<ConfigMap>(name, owner).await? {
                launch.check_cancelled()?;
                let (sent, total) = (size(index * PART_BYTES), size(code.archive.bytes));
                launch.progress(format_args!("uploading the code: {sent} of {total}"));
                let labels = json!({ marks::MANAGED_BY: "opweave" });
                let manifest = json!({
                    "apiVersion": "v1",
                    "kind": "ConfigMap",
                    "metadata": { "name": name, "labels": labels, "ownerReferences": [owner] },
                    "immutable": true,
                    "binaryData": { format!("part-{index}"): ByteString(part.to_vec()) },
                });
                if api.create::<ConfigMap>(&manifest).await?.is_some() {
                    break;
                }
            }
        }
        Ok(())
    };
    sent.await.map_err(|error: Error| match error.kind() {
        ErrorKind::Denied => {
            error.with_hint("`code` needs the rights to create and patch ConfigMaps")
        }
        _ => error,
    })
}
