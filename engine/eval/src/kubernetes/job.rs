//! The Job and the Secret that run an evaluation's trials, and what their status says.

use std::collections::{BTreeMap, BTreeSet};

use belay_backends::machine::state::Hardware;
use serde_json::{Value, json};

/// The hidden command that a pod runs.
pub const WORKER_COMMAND: &str = "__trial";
/// The variable of the Secret that holds the pods' orders.
pub const ORDERS_VARIABLE: &str = "BELAY_TRIAL";
const CONTAINER: &str = "trial";
/// How often a trial's pod may fail before the trial is given up.
const RETRIES: u32 = 3;
/// Kubernetes deletes a finished Job after this long, in case belay is not there to do it.
const KEEP_FINISHED_SECONDS: u32 = 24 * 3600;
/// What belay and QEMU need beside the machine's memory.
const OVERHEAD_BYTES: u64 = 768 << 20;
const USER: u32 = 65_532;

pub(super) struct Shape<'a> {
    pub image: &'a str,
    pub trials: u32,
    pub parallel: u32,
    /// The largest machine.
    pub hardware: Hardware,
    pub kvm_resource: Option<String>,
    /// Whether the remote is on the node's loopback, which a pod reaches only on the node's network.
    pub uses_host_network: bool,
}

pub(super) fn secret(name: &str, variables: &BTreeMap<String, String>) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": labels()}, "immutable": true, "stringData": variables})
}

fn labels() -> Value {
    json!({"app.kubernetes.io/managed-by": "belay"})
}

pub(super) fn job(name: &str, shape: &Shape) -> Value {
    let requests = json!({"cpu": shape.hardware.cpus.to_string(), "memory": (shape.hardware.memory_bytes + OVERHEAD_BYTES).to_string()});
    let limits = Value::from_iter(shape.kvm_resource.iter().map(|name| (name, "1")));
    let container = json!({
        "name": CONTAINER,
        "image": shape.image,
        "command": ["belay", WORKER_COMMAND],
        "envFrom": [{"secretRef": {"name": name}}],
        "env": [{"name": "HOME", "value": "/scratch"}, {"name": "TMPDIR", "value": "/scratch"}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "resources": {"requests": requests, "limits": limits},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
    });
    let pod = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "hostNetwork": shape.uses_host_network,
        "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"},
        "securityContext": {"runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
    });
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels()},
        "spec": {
            "completionMode": "Indexed",
            "completions": shape.trials,
            "parallelism": shape.parallel,
            "backoffLimitPerIndex": RETRIES,
            // A node that is drained or taken back is not the trial's fault.
            "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]},
            "ttlSecondsAfterFinished": KEEP_FINISHED_SECONDS,
            "template": {"metadata": {"labels": labels()}, "spec": pod},
        },
    })
}

/// Reads a list of indexes such as `1,3-5`.
pub(super) fn indexes(list: &Value) -> BTreeSet<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.as_str().unwrap_or_default().split(',').filter_map(range).flatten().collect()
}

pub(super) fn is_finished(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|own| own["status"] == "True" && (own["type"] == "Complete" || own["type"] == "Failed"))
}

/// Why a pod does not start: a word such as `ImagePullBackOff`, and a sentence.
pub(super) fn obstacle(pod: &Value) -> Option<(&str, &str)> {
    let waiting = &pod["status"]["containerStatuses"][0]["state"]["waiting"];
    let unscheduled = pod["status"]["conditions"]
        .as_array()?
        .iter()
        .find(|own| own["type"] == "PodScheduled" && own["status"] == "False");
    let cause = unscheduled.unwrap_or(waiting);
    cause["reason"].as_str().zip(cause["message"].as_str())
}

/// The last words of the newest pod of trial `index` that has ended.
pub(super) fn last_words(pods: &[Value], index: u32) -> Option<String> {
    let index = index.to_string();
    let own = pods
        .iter()
        .filter(|pod| pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"] == index);
    let status = &own.max_by_key(|pod| pod["metadata"]["creationTimestamp"].as_str())?["status"];
    let ended = &status["containerStatuses"][0]["state"]["terminated"];
    let logged = ended["message"].as_str().and_then(|log| {
        log.lines().rev().find_map(|line| line.strip_prefix("error: ")).or(log.lines().last())
    });
    status["message"].as_str().or(logged).or(ended["reason"].as_str()).map(str::to_owned)
}

#[test]
fn lists_of_indexes_have_ranges() {
    assert_eq!(Vec::from_iter(indexes(&json!("0,2-4,9"))), [0, 2, 3, 4, 9]);
    assert_eq!([indexes(&json!("")), indexes(&Value::Null)], [BTreeSet::new(), BTreeSet::new()]);
}
