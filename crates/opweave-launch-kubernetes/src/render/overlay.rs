//! The user's `pod` table, merged into the pod template.
//!
//! k8s-openapi's `DeepMerge` needs the overlay as its own types. Those drop a field that is misspelt
//! or newer than the crate without a word, and have no way to delete a key.
//!
//! Tables are merged key by key. An item of `containers` is merged into the one of the same name.
//! An item of `env`, `volumes`, `volumeMounts` or `imagePullSecrets` replaces its namesake. Other
//! items of those lists, and `tolerations`, are added. Any other list replaces the whole.

use opweave_backend::Error;
use serde_json::{Map, Value};

use crate::marks;

/// What supervision, or the pods' finding each other, depends on.
const RESERVED_SPEC: [&str; 4] = [
    "activeDeadlineSeconds",
    "hostname",
    "restartPolicy",
    "subdomain",
];

/// Tables are merged key by key, and a null deletes a key. In the lists that Kubernetes itself
/// merges, an item goes into the one with the same key. Tolerations are added to. Anything else
/// takes the place of what was there.
pub(crate) fn merge(base: &mut Value, overlay: &Value) {
    merge_field("", base, overlay);
}

fn merge_field(field: &str, base: &mut Value, overlay: &Value) {
    match (base, overlay, item_key(field)) {
        (Value::Object(base), Value::Object(overlay), _) => {
            for (field, value) in overlay {
                if value.is_null() {
                    base.remove(field);
                } else {
                    merge_field(field, base.entry(field).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(base), Value::Array(overlay), Some(key)) => {
            for item in overlay {
                match base.iter_mut().find(|known| known[key] == item[key]) {
                    Some(known) if field == "containers" => merge(known, item),
                    // A volume or a variable has one source, so the old one must go.
                    Some(known) => *known = item.clone(),
                    None => base.push(item.clone()),
                }
            }
        }
        (Value::Array(base), Value::Array(overlay), None) if field == "tolerations" => {
            base.extend_from_slice(overlay);
        }
        (base, ..) => *base = overlay.clone(),
    }
}

fn item_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "env" | "imagePullSecrets" | "volumes" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        _ => None,
    }
}

/// Whether a label or an annotation is opweave's to set.
pub(crate) fn is_reserved(key: &str) -> bool {
    key.starts_with("opweave/") || key == marks::MANAGED_BY
}

/// Why `overlay` cannot be used. The API server checks the rest of it at launch.
pub(crate) fn fault(overlay: &Map<String, Value>) -> Option<Error> {
    let refuse = |why: String| Some(Error::invalid(why));
    for (key, value) in overlay {
        if key != "metadata" && key != "spec" {
            let error = Error::invalid(format!("`pod` holds `metadata` and `spec`, not `{key}`"));
            return Some(error.with_hint(format_args!("did you mean `pod.spec.{key}`?")));
        }
        if !value.is_object() {
            return refuse(format!("`pod.{key}` must be a table"));
        }
    }
    let field = |table: &str, key: &str| overlay.get(table)?.get(key);
    if let Some(key) = RESERVED_SPEC
        .iter()
        .find(|key| field("spec", key).is_some())
    {
        return refuse(format!("`pod.spec.{key}` is set by opweave"));
    }
    for table in ["labels", "annotations"] {
        let Some(value) = field("metadata", table) else {
            continue;
        };
        let Some(entries) = value.as_object() else {
            return refuse(format!("`pod.metadata.{table}` must be a table"));
        };
        if let Some(key) = entries.keys().find(|key| is_reserved(key)) {
            return refuse(format!(
                "`{key}` in `pod.metadata.{table}` is set by opweave"
            ));
        }
    }
    let containers = field("spec", "containers")?.as_array();
    let is_whole = |item: &Value| item["name"] == marks::CONTAINER || item["image"].is_string();
    (!containers.is_some_and(|items| items.iter().all(is_whole))).then(|| {
        Error::invalid(
            "`pod.spec.containers` must be a list of containers that each have an `image`",
        )
        .with_hint(format_args!(
            "to change the one that runs the command, give `name = \"{}\"`",
            marks::CONTAINER
        ))
    })
}
