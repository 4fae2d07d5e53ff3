//! The `belay` command that programs in the machine run. The host parses the arguments and writes the answer's text.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use belay_wire::frame::{self, MAX_FRAME};
use belay_wire::inside::{Answer, Request, RestoreCause};

use crate::requests::{Completion, address};

/// Leaves room in a frame for the rest of the request, and for the overhead of the frame's encoding.
const MAX_INPUT: usize = MAX_FRAME / 4 * 3;

pub(crate) fn run(arguments: Vec<String>) -> ExitCode {
    let mut input = Vec::new();
    match arguments.first().map(String::as_str) {
        // Each MCP message is a separate request, so the host keeps no state that a rewind would make stale.
        Some("mcp") => {
            return std::thread::scope(|scope| {
                for line in io::stdin().lock().split(b'\n').map_while(Result::ok) {
                    scope.spawn(|| ask(&arguments, line));
                }
                ExitCode::SUCCESS
            });
        }
        // After a read error, send the input that was read. The host then reports what is wrong with it.
        Some("hook" | "__record") if !io::stdin().is_terminal() => drop(io::stdin().read_to_end(&mut input)),
        _ => {}
    }
    ask(&arguments, input).into()
}

fn ask(arguments: &[String], mut input: Vec<u8>) -> u8 {
    input.truncate(MAX_INPUT);
    let directory = std::env::current_dir().unwrap_or_default().into_os_string().into_vec().into();
    let trace = ["TRACEPARENT", "TRACESTATE"].map(|name| std::env::var(name).ok());
    let mut request =
        Request { arguments: arguments.to_vec(), directory, input: input.into(), restored: None, trace };
    let answer = loop {
        match exchange(&request) {
            Ok(Ok(answer)) => break answer,
            // A plain start has nothing to report, and must not overwrite the report of an earlier rewind.
            Ok(Err(restored)) if restored.cause == RestoreCause::Start && request.restored.is_some() => {}
            Ok(Err(restored)) => request.restored = Some(restored),
            Err(error) => break Answer::failure(format_args!("cannot reach the host: {error}")),
        }
    };
    let mut output = io::stdout().lock();
    // The caller may have closed its end of the output.
    let _ = output.write_all(&answer.output).and_then(|()| output.flush());
    let _ = io::stderr().write_all(answer.errors.as_bytes());
    answer.code
}

fn exchange(request: &Request) -> io::Result<Completion> {
    let socket = UnixStream::connect_addr(&address()?)?;
    frame::write(&socket, request)?;
    frame::Reader::new(&socket).read()?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
