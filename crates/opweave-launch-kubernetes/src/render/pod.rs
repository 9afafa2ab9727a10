//! The pod template of one Job.

use opweave_backend::{
    CODE_VAR, CONTAINER_CODE, Env, GANG_VARS, MASTER_PORT, OPWEAVE_PORT, RESULT_FILE_VAR, Result,
    TOKEN_VAR, keep_out_of_gang, meeting_env,
};
use serde_json::{Value, json};

use super::{
    Details, Group, Manifests, overlay, pruned, resources, seconds, secret_key, start, volumes,
};
use crate::code;
use crate::marks::{self, INSTANCE_TYPE};
use crate::settings::Toleration;

/// What a worker writes here, the kubelet copies into the pod's status.
const RESULT_FILE: &str = "/dev/termination-log";

impl Manifests<'_> {
    pub(super) fn template(&self, group: &Group<'_>) -> Result<Value> {
        let (job, table, role) = (self.attempt.job(), &self.table, group.first.role);
        let limits = resources::limits(role, table)?;
        let (mut volumes, mut mounts) = volumes::of_role(role, table)?;
        for (volume, mount) in self.attempt.code().into_iter().flat_map(code::volumes) {
            volumes.push(volume);
            mounts.push(mount);
        }

        let mut annotations = json!(table.annotations);
        overlay::merge(&mut annotations, &group.numbering());
        let mut node_selector = table.node_selector.clone();
        if let Some(name) = &role.resources.instance_type {
            node_selector.insert(INSTANCE_TYPE.to_owned(), name.clone());
        }
        let devices = limits.keys().filter(|name| name.contains('/'));
        let tolerations = devices.map(|name| Toleration::of_resource(name));
        let tolerations: Vec<_> = tolerations.chain(table.tolerations.clone()).collect();
        let pull_secrets = table.pull_secrets.iter();
        let pull_secrets: Vec<_> = pull_secrets.map(|name| json!({ "name": name })).collect();
        let mut plain = self.plain_env(group);
        let command = self.command(group, &mut plain)?;
        let command: Vec<_> = command.iter().map(|word| literal(word)).collect();
        let may_lock = self.attempt.details() != Some(Details::MayNotLockMemory);
        let capability =
            (may_lock && resources::uses_rdma(role)).then_some([resources::LOCK_MEMORY]);
        let on_host = |key| table.pod.get("spec").is_some_and(|spec| spec[key] == true);

        let mut template = pruned(json!({
            "metadata": { "labels": self.labels(), "annotations": annotations },
            "spec": {
                "restartPolicy": "Never",
                "subdomain": self.has_peers().then(|| self.attempt.name()),
                // On the host's network, a pod would not know its peers' names.
                "dnsPolicy": on_host("hostNetwork").then_some("ClusterFirstWithHostNet"),
                // The Job's own deadline would also count the wait for a node. Pods that restart
                // wait for each other, and so keep the time themselves.
                "activeDeadlineSeconds": job.timeout.map(seconds).filter(|_| self.restarts().is_none()),
                "terminationGracePeriodSeconds": seconds(job.grace_or_default()),
                // As process 1, the worker would ignore SIGTERM unless it had a handler.
                "shareProcessNamespace": !on_host("hostPID"),
                // A Service called `master` or `opweave` would bring its own `..._PORT` variable.
                "enableServiceLinks": false,
                "serviceAccountName": table.service_account,
                "priorityClassName": table.priority_class,
                "imagePullSecrets": pull_secrets,
                "nodeSelector": node_selector,
                "tolerations": tolerations,
                "volumes": volumes,
                "containers": [{
                    "name": marks::CONTAINER,
                    "image": role.image,
                    "imagePullPolicy": table.pull_policy,
                    "command": command,
                    "workingDir": role.workdir.as_ref().filter(|_| job.code.is_none()),
                    "env": self.env(group, &plain),
                    "securityContext": { "capabilities": { "add": capability } },
                    "resources": { "limits": limits, "requests": limits },
                    "volumeMounts": mounts,
                }],
            },
        }));
        overlay::merge(&mut template, &Value::Object(table.pod.clone()));
        let lifecycle = template.pointer("/spec/containers/0/lifecycle/preStop");
        // A container has only one hook, so the overlay's takes the place of this.
        if !self.has_start_up_program(role) && table.shell != Some(false) && lifecycle.is_none() {
            let hook = json!({ "preStop": { "exec": { "command": start::pre_stop_command() } } });
            let worker = json!({ "name": marks::CONTAINER, "lifecycle": hook });
            overlay::merge(
                &mut template,
                &json!({ "spec": { "containers": [worker] } }),
            );
        }
        Ok(template)
    }

    fn plain_env(&self, group: &Group<'_>) -> Env {
        let name = self.attempt.name();
        let master = match self.has_peers() {
            true => format!("{name}-0.{name}"),
            false => "127.0.0.1".to_owned(),
        };
        let mut plain = self.attempt.role_env(group.first.role_index);
        plain.extend(meeting_env(&master, MASTER_PORT, OPWEAVE_PORT));
        plain.extend(self.attempt.service_env(|it| self.later_host(it)));
        keep_out_of_gang(group.first.role, &mut plain);
        plain.insert(RESULT_FILE_VAR.to_owned(), RESULT_FILE.to_owned());
        plain.extend(
            (self.attempt.code()).map(|_| (CODE_VAR.to_owned(), CONTAINER_CODE.to_owned())),
        );
        plain
    }

    fn env(&self, group: &Group<'_>, plain: &Env) -> Vec<Value> {
        let (name, first) = (self.attempt.name(), &group.first);
        let plain = plain
            .iter()
            .map(|(name, value)| json!({ "name": name, "value": literal(value) }));

        let annotation = |name: &str, key: &str| {
            let path = format!("metadata.annotations['{key}']");
            json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } })
        };
        let counts = [
            ("OPWEAVE_FAILURES", marks::FAILURES),
            ("OPWEAVE_INTERRUPTIONS", marks::INTERRUPTIONS),
        ];
        let counts = counts.into_iter().filter(|_| self.restarts().is_some());
        let counts = counts.map(|(name, key)| annotation(name, key));
        let indexes = self.attempt.index_vars(first.role_index).into_iter();
        let mut numbers: Vec<_> = indexes.map(|name| (name, first.index)).collect();
        // Those of several workers are the start-up program's to work out.
        if first.role.worker_count() == 1 {
            numbers.extend([("RANK", first.rank), ("ROLE_RANK", first.role_rank)]);
        }
        // The start-up program clears them itself, once it has read them.
        if first.role.service && !self.has_start_up_program(first.role) {
            numbers.retain(|(name, _)| !GANG_VARS.contains(name));
        }
        let numbers = numbers.iter().map(|(name, first)| match group.replicas {
            1 => json!({ "name": name, "value": first.to_string() }),
            _ => annotation(name, marks::INDEX),
        });

        let token = (!self.makes_token()).then_some(TOKEN_VAR);
        let secrets = first.role.secret_env.iter().map(String::as_str);
        let secrets = secrets
            .chain(token)
            .chain(self.claim().map(|_| code::URL_VAR));
        let secrets = secrets.map(|variable| {
            let source = json!({ "secretKeyRef": { "name": name, "key": secret_key(variable) } });
            json!({ "name": variable, "valueFrom": source })
        });
        plain.chain(numbers).chain(counts).chain(secrets).collect()
    }
}

/// The kubelet expands `$(NAME)` in commands and values, and turns `$$` into `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}
