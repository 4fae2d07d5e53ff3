//! What steps print. The output of a running program is in a file, which is replaced as the output grows. It moves to the
//! catalog when the program ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use belay_backends::output::Excerpt;
use belay_base::error::Result;
use belay_base::ids::StepId;
use belay_base::masking::{mask_given, mask_printed};
use belay_base::progress::Silent;
use belay_catalog::PackedOutput;
use belay_catalog::steps::Step;
use belay_history::sandbox::Sandbox;
use belay_store::lock::{Access, Lock};
use belay_store::private_directory;
use parking_lot::Mutex;

const MIN_PAUSE: Duration = Duration::from_millis(100);
/// The pause after writing the file, as a multiple of the time that took.
const REST_FACTOR: u32 = 10;
/// How much of the known output is searched for in a newer one, to find where the new part begins.
const OVERLAP: usize = 4 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// The text, with its escape codes and with credentials masked. `None` if nothing is kept.
    pub text: Option<String>,
    /// Whether more may follow.
    pub is_live: bool,
}

/// What `step` has printed so far.
pub fn read(sandbox: &Sandbox, step: &Step) -> Result<Output> {
    let file = file_of(sandbox, step.id);
    let lock = file.with_extension("lock");
    // Read in the order opposite to that in which a program's end is recorded, so that its last lines are not missed.
    let is_live = lock.exists() && Lock::try_take(&lock, Access::Shared)?.is_none();
    let so_far = fs::read_to_string(&file).ok();
    let text = sandbox.read(|rows| rows.output(step.id))?.or(so_far);
    Ok(Output { text, is_live: is_live || step.is_at_work() })
}

/// The part of `output` that follows `known`, which is an earlier reading of the same output.
pub fn added_since<'a>(known: &str, output: &'a str) -> &'a str {
    // The middle of a long output is left out, so look for the end of the known text.
    let end = &known[known.ceil_char_boundary(known.len().saturating_sub(OVERLAP))..];
    let after = |marker: &str| output.rfind(marker).map(|at| &output[at + marker.len()..]);
    let from_gap = || Some(&output[output[..output.find(" bytes are left out]\n")?].rfind('[')?..]);
    output.strip_prefix(known).or_else(|| after(end)).or_else(from_gap).unwrap_or(output)
}

fn file_of(sandbox: &Sandbox, step: StepId) -> PathBuf {
    sandbox.directory().join("output").join(step.to_string())
}

/// What is needed to recognise the credentials that a command may print.
#[derive(Clone)]
pub(crate) struct Secrets {
    pub(crate) line: String,
    /// The command's variables and arguments, with credentials not masked.
    pub(crate) given: String,
}

impl Secrets {
    pub(crate) fn hide_in(&self, excerpt: Excerpt) -> String {
        excerpt.into_text(|text| mask_printed(&self.line, mask_given(&self.given, text)))
    }
}

/// Keeps the file of a running program's output up to date.
pub(crate) struct LiveOutput {
    step: StepId,
    file: PathBuf,
    secrets: Secrets,
    stop: Sender<()>,
    writer: JoinHandle<()>,
    /// Tells readers that the program is running. `None` if the file cannot be written.
    lock: Option<Lock>,
}

impl LiveOutput {
    pub(crate) fn start(
        sandbox: &Sandbox,
        step: StepId,
        secrets: Secrets,
        excerpt: Arc<Mutex<Excerpt>>,
    ) -> Self {
        let (file, (stop, stopped)) = (file_of(sandbox, step), channel());
        let directory = sandbox.directory().join("output");
        remove_orphans(sandbox, &directory);
        let lock = private_directory(&directory)
            .and_then(|()| Lock::take(&file.with_extension("lock"), Access::Exclusive, &Silent));
        let (path, known) = (file.clone(), secrets.clone());
        let writer = std::thread::spawn(move || {
            let (mut pause, mut written) = (MIN_PAUSE, 0);
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let started = Instant::now();
                let grown = Some(excerpt.lock()).filter(|own| own.written() > written).map(|own| own.clone());
                if let Some(mut grown) = grown {
                    written = grown.written();
                    grown.drop_unfinished_line();
                    replace(&path, &known.hide_in(grown));
                }
                pause = MIN_PAUSE.max(started.elapsed() * REST_FACTOR);
            }
        });
        Self { step, file, secrets, stop, writer, lock: lock.ok() }
    }

    /// Stores the whole output in the catalog of the sandbox that `open` gives. If that fails, the output stays in the file.
    pub(crate) fn finish(self, excerpt: Excerpt, open: impl FnOnce() -> Result<Sandbox>) {
        drop(self.stop);
        let (_, text) = (self.writer.join(), self.secrets.hide_in(excerpt));
        let stored = open().and_then(|sandbox| match text.is_empty() {
            true => Ok(()),
            false => {
                let (packed, limits) = (PackedOutput::new(&text)?, sandbox.engine.store.limits());
                sandbox.write(|rows| rows.keep_output(self.step, &packed, limits))
            }
        });
        match stored {
            Ok(()) => [self.file.with_extension("lock"), self.file]
                .iter()
                .for_each(|path| _ = fs::remove_file(path)),
            Err(_) => replace(&self.file, &text),
        }
        drop(self.lock);
    }
}

/// Replaces the file in one step. A failure is ignored, since the program must run on without it.
fn replace(file: &Path, text: &str) {
    let spare = file.with_extension("new");
    let _ = fs::write(&spare, text).and_then(|()| fs::rename(&spare, file));
}

/// Removes the files of steps that no longer exist. A belay that is killed leaves its files behind.
fn remove_orphans(sandbox: &Sandbox, directory: &Path) {
    for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let step = path.file_stem().and_then(|name| name.to_str()?.parse().ok());
        if step.is_none_or(|step| sandbox.read(|rows| rows.step(step)).is_err()) {
            let _ = fs::remove_file(path);
        }
    }
}

#[test]
fn only_new_output_follows_even_when_its_middle_is_left_out() {
    assert_eq!(added_since("", "a\n"), "a\n");
    assert_eq!(added_since("a\n", "a\na\n"), "a\n");
    let lines = |range: std::ops::Range<u32>| range.map(|number| format!("{number}\n")).collect::<String>();
    let cut = |from, to| format!("start\n[9 bytes are left out]\n{}", lines(from..to));
    assert_eq!(added_since(&cut(0, 5000), &cut(1000, 5002)), "5000\n5001\n");
    assert_eq!(added_since(&cut(0, 5000), &cut(9000, 9001)), "[9 bytes are left out]\n9000\n");
}
