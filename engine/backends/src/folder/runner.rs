//! Runs a folder's programs, directly on the host.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use belay_base::error::{Context, Error, Result};
use belay_base::path::TreePath;
use belay_history::sandbox::{Engine, Locked, Sandbox};
use belay_wire::{Attachment, Program, Task};

use crate::folder::{Folder, keeper};
use crate::output::Relay;
use crate::program::{Exec, NewTerminal, Process, Runner, Streams, ask_host};
use crate::stream::Stream;
use crate::tar_stream;

impl Runner for Folder {
    fn working_directory(&self) -> &Path {
        self.0.root.path()
    }

    fn check(&self, sandbox: &Sandbox, exec: &Exec) -> Result<()> {
        match exec.user {
            Some(_) => {
                Err(Error::usage(format!("{} is a folder", sandbox.name)).with_hint("this is for machines"))
            }
            None => Ok(()),
        }
    }

    fn ask_untouched(&self, engine: &Engine, script: &str) -> Result<String> {
        Ok(ask_host(engine, script, &[]))
    }

    fn inherited_variables(&self) -> Vec<(OsString, OsString)> {
        std::env::vars_os().collect()
    }

    fn spawn(&self, _: &Locked, exec: &Exec, streams: Streams, relay: &mut Relay) -> Result<Process> {
        start_on_host(self.working_directory(), exec, streams, relay)
    }

    fn start_terminal(
        &self,
        sandbox: &Locked,
        &NewTerminal { name, exec, size, background }: &NewTerminal,
    ) -> Result<Stream> {
        let bytes = |text: OsString| text.into_vec().into();
        let program = Program {
            argv: exec.argv.iter().cloned().map(bytes).collect(),
            env: exec.env.iter().cloned().map(|(name, value)| (bytes(name), bytes(value))).collect(),
            home: bytes(self.working_directory().into()),
            workdir: exec.workdir.clone().map(|workdir| bytes(workdir.into())),
            attachment: Attachment::Terminal(size),
            user: Default::default(),
        };
        keeper::start_and_open(sandbox, &Task::Keep { name: name.to_owned(), program, background })
    }

    fn view_terminal(&self, sandbox: &Sandbox, task: Task) -> Result<Option<Stream>> {
        keeper::open(sandbox, &task)
    }

    fn unpack(
        &self,
        _: &Sandbox,
        archive: File,
        into: &TreePath,
        may_replace: &dyn Fn(&TreePath) -> Result<()>,
    ) -> io::Result<()> {
        tar_stream::unpack(archive, self.working_directory(), into, may_replace)
    }
}

fn start_on_host(root: &Path, exec: &Exec, streams: Streams, relay: &mut Relay) -> Result<Process> {
    let workdir = exec.workdir.as_ref().map_or_else(|| root.to_owned(), |workdir| root.join(workdir));
    if !workdir.is_dir() {
        return Err(Error::usage(format!("{} is not a directory", workdir.display()))
            .with_flag_hint("check --workdir", "check the working directory"));
    }
    let [output, errors] = relay.stand_between(streams.output, streams.errors).doing("pass on the output")?;
    let mut errors = File::from(errors);
    let mut command = std::process::Command::new(&exec.argv[0]);
    command.args(&exec.argv[1..]).env("PWD", &workdir).current_dir(workdir).envs(exec.env.clone());
    if exec.detach || exec.own_group {
        command.process_group(0);
    }
    command.stdin(streams.input).stdout(output).stderr(errors.try_clone().doing("share standard error")?);
    Ok(command.spawn().map(Process::Host).unwrap_or_else(|error| {
        let (code, reason) = match error.kind() {
            std::io::ErrorKind::NotFound => (127, "command not found".to_owned()),
            _ => (126, belay_base::error::reason(&error)),
        };
        // A failed write is ignored, since the exit code reports the problem too.
        let _ = writeln!(errors, "belay: {}: {reason}", exec.argv[0].display());
        Process::Refused(code)
    }))
}
