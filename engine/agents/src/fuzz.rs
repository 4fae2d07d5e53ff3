//! Fuzzes the parsing of a hook's event, and of the command line in the event.

use std::path::Path;

use belay_base::masking::mask;
use belay_base::risk::{Outline, Place, Risk};

use crate::event::{HookEvent, Kind};
use crate::known::Agent;

pub fn run(input: &[u8]) -> bool {
    let place =
        Place { root: Path::new("/work"), directory: Path::new("/work/app"), home: Some(Path::new("/root")) };
    let line = match HookEvent::parse(Agent::Claude, input, place.directory).kind {
        Kind::Before(tool) | Kind::After(tool, _) => tool.judge(place).0,
        Kind::Prompt(text) | Kind::Message(text) | Kind::Stop(Some(text)) => text,
        // Few mutations leave the JSON valid, so every other input is tried as a command line.
        _ => String::from_utf8_lossy(input).into_owned(),
    };
    Risk::of(&mask(&line), place);
    !Outline::of(&line).programs.is_empty()
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("hook", run);
}
