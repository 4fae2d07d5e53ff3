//! Speaks to a cluster through `kubectl`, so that the user's context and sign-in work.

use std::process::Command;
use std::time::Duration;

use belay_base::error::{Error, ErrorKind, Result, reason};
use belay_engine::collect_output::on_host;
use belay_history::sandbox::Engine;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const TIME_LIMIT: Duration = Duration::from_secs(120);
const MAX_OUTPUT: usize = 256 << 20;

/// Where the trials run. The context is fixed at the start, since the user may switch to another meanwhile.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cluster {
    pub context: Option<String>,
    pub namespace: Option<String>,
}

impl Cluster {
    /// Fails unless the user may create Jobs and Secrets there.
    pub fn find(engine: &Engine, namespace: Option<String>) -> Result<Self> {
        // Inside a pod, kubectl works without a context.
        let context = Self::default()
            .run(engine, &["config", "current-context"], None)
            .ok()
            .map(|name| name.trim().to_owned());
        let cluster = Self { context, namespace };
        let trial =
            serde_json::json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"generateName": "belay-"}});
        cluster.run(engine, &["create", "--dry-run=server", "-f", "-"], Some(&trial))?;
        Ok(cluster)
    }

    pub(super) fn run(&self, engine: &Engine, arguments: &[&str], input: Option<&Value>) -> Result<String> {
        let mut command = Command::new("kubectl");
        command.env("PATH", &engine.host.search_path).args(arguments);
        command
            .args(self.context.iter().map(|name| format!("--context={name}")))
            .args(self.namespace.iter().map(|name| format!("--namespace={name}")));
        let input = input.map(Value::to_string).unwrap_or_default();
        let (code, printed) =
            on_host(engine, command, input.as_bytes(), TIME_LIMIT, MAX_OUTPUT).map_err(|error| {
                Error::new(ErrorKind::MissingTool, format!("cannot run kubectl: {}", reason(&error)))
                    .with_hint("install it, and check that `kubectl get jobs` works")
            })?;
        engine.reporter.check_cancelled()?;
        if code == 0 {
            return Ok(printed.stdout);
        }
        let said = if printed.timed_out {
            "it did not answer"
        } else {
            printed.stderr.lines().last().unwrap_or_default()
        };
        let message = format!("`kubectl {}` failed: {}", arguments[0], belay_base::masking::mask(said));
        Err(Error::new(ErrorKind::Cluster, message)
            .with_hint("check that `kubectl get jobs` works in that namespace"))
    }

    /// Like [`run`](Self::run), for the JSON that kubectl prints. Null if it prints nothing.
    pub(super) fn json(&self, engine: &Engine, arguments: &[&str], input: Option<&Value>) -> Result<Value> {
        self.run(engine, &[arguments, &["-o", "json"]].concat(), input)
            .map(|printed| printed.parse().unwrap_or_default())
    }

    /// The name of the resource through which nodes offer `/dev/kvm`, as a device plugin does.
    pub(super) fn kvm_resource(&self, engine: &Engine) -> Option<String> {
        let nodes = self.json(engine, &["get", "nodes"], None).ok()?;
        let mut offers = nodes["items"]
            .as_array()?
            .iter()
            .filter_map(|node| node["status"]["allocatable"].as_object())
            .flatten();
        offers.find(|(name, amount)| name.ends_with("/kvm") && *amount != "0").map(|(name, _)| name.clone())
    }
}
