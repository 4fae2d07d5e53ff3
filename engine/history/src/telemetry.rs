//! Receives spans from other programs, and exports spans to a collector.

use std::collections::BTreeSet;
use std::io::{BufRead, Write};
use std::process::{ChildStdin, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::masking::{MASK, mask, mask_named};
use belay_tracing::{Attributes, Collector, Origin, Receiver, Span};
use jiff::Timestamp;
use serde_json::Value;

use crate::helper::Job;
use crate::sandbox::{Engine, Sandbox};

/// How often an exporter looks for new spans.
const EXPORT_EVERY: Duration = Duration::from_secs(1);
/// The file in the store that says why the last live export failed, if it did.
const EXPORT_PROBLEM: &str = "export-problem";

/// Adds other programs' spans to the sandbox's traces, with credentials masked. Returns how many spans were new.
pub fn add_spans(sandbox: &Sandbox, mut spans: Vec<Span>) -> Result<usize> {
    // Fail if the sandbox has been removed.
    sandbox.head_number()?;
    if sandbox.engine.store.room()? == 0 {
        return Err(Error::new(ErrorKind::StoreFull, "the store's disk is too full for more spans"));
    }
    let mut last: Option<[Arc<Origin>; 2]> = None;
    for span in &mut spans {
        span.name = mask(&span.name);
        span.status_message = span.status_message.as_deref().map(mask);
        let events = span.events.iter_mut().map(|event| &mut event.attributes);
        let links = span.links.iter_mut().map(|link| &mut link.attributes);
        events.chain(links).chain([&mut span.attributes]).for_each(mask_all);
        span.events.iter_mut().for_each(|event| event.name = mask(&event.name));
        if let Some(origin) = &mut span.origin {
            last.take_if(|[given, _]| !Arc::ptr_eq(given, origin));
            let [_, masked] = last.get_or_insert_with(|| {
                let mut masked = Origin::clone(origin);
                mask_all(&mut masked.resource);
                [Arc::clone(origin), Arc::new(masked)]
            });
            *origin = Arc::clone(masked);
        }
    }
    sandbox.engine.with_spans(|store| store.receive(sandbox.name.as_str(), &spans))
}

/// Starts an OTLP receiver that adds spans to the sandbox. `received` is called with the number of new spans.
pub fn start_receiver(
    sandbox: &Sandbox,
    received: impl Fn(usize) + Send + Sync + 'static,
) -> Result<Receiver> {
    let sandbox = sandbox.clone();
    Receiver::start(move |spans| add_spans(&sandbox, spans).map(&received).map_err(|error| error.to_string()))
        .doing("start the receiver")
}

fn mask_all(attributes: &mut Attributes) {
    attributes.iter_mut().for_each(|(name, value)| mask_value(name, value));
}

fn mask_value(name: &str, value: &mut Value) {
    match value {
        Value::String(text) => *text = mask_named(name, text),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| mask_value(name, item));
            // Also mask the items as one command line: a word such as `--password` marks the next as a credential.
            let line = Vec::from_iter(items.iter().filter_map(Value::as_str)).join(" ");
            let masked = mask(&line);
            let is_hidden = |item: &&mut Value| {
                masked != line && item.as_str().is_some_and(|word| !masked.contains(word))
            };
            items.iter_mut().filter(is_hidden).for_each(|item| *item = MASK.into());
        }
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| mask_value(name, field)),
        _ => {}
    }
}

/// Sends the new spans of chosen sandboxes to a collector. A helper process sends them, so the caller never waits.
pub struct LiveExport {
    engine: Engine,
    job: Job,
    helper: Option<ChildStdin>,
}

impl LiveExport {
    /// Exports the spans of `sandbox` until this process ends.
    pub fn follow(&mut self, sandbox: &str) {
        let start = || Some(self.engine.spawn_helper(&self.job, Stdio::null()).ok()?.0);
        self.helper = self.helper.take().or_else(start);
        // An error is ignored, since the spans are in the store whether or not they are exported.
        let _ = self.helper.as_mut().map(|helper| writeln!(helper, "{sandbox}"));
    }
}

/// Prepares a live export of the spans that end after this call.
pub fn export_live(engine: &Engine, collector: Collector) -> LiveExport {
    LiveExport { engine: engine.clone(), job: Job::Export(collector, Timestamp::now()), helper: None }
}

/// Why the last live export failed, if it did.
pub fn export_problem(engine: &Engine) -> Option<String> {
    std::fs::read_to_string(engine.store.directory().join(EXPORT_PROBLEM)).ok()
}

/// The helper process's side of a [`LiveExport`]. It reads the names of the sandboxes from standard input.
pub fn run_export(engine: &Engine, collector: &Collector, since: Timestamp) -> Result<()> {
    let ((sender, named), mut sandboxes) = (channel(), BTreeSet::new());
    std::thread::spawn(move || {
        std::io::stdin().lock().lines().map_while(Result::ok).try_for_each(|name| sender.send(name))
    });
    loop {
        match named.recv_timeout(EXPORT_EVERY) {
            Ok(name) => _ = sandboxes.insert(name),
            Err(end) => {
                sandboxes.iter().try_for_each(|name| send_new(engine, collector, name, since))?;
                if end == RecvTimeoutError::Disconnected {
                    return Ok(());
                }
            }
        }
    }
}

/// Sends the spans that were not sent before. Spans that the collector fails to accept are not sent again.
fn send_new(engine: &Engine, collector: &Collector, sandbox: &str, since: Timestamp) -> Result<()> {
    let note = engine.store.directory().join(EXPORT_PROBLEM);
    loop {
        let spans = engine.with_spans(|store| store.claim(collector.address(), sandbox, since))?;
        if spans.is_empty() {
            return Ok(());
        }
        match collector.send(&spans) {
            Ok(_) => _ = std::fs::remove_file(&note),
            Err(problem) => return std::fs::write(&note, problem).doing("note a failed export"),
        }
    }
}

#[test]
fn a_credential_among_arguments_is_masked() {
    let mut arguments = serde_json::json!(["mysql", "--password", "hunter2hunter2", "shop"]);
    mask_value("process.command_args", &mut arguments);
    assert_eq!(arguments, serde_json::json!(["mysql", "--password", MASK, "shop"]));
}
