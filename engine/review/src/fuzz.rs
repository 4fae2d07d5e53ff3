//! Fuzzes the reading and assessing of a transcript.

use crate::{signs, transcript};

pub fn run(input: &[u8]) -> bool {
    let (file, mut acts) = (tempfile::NamedTempFile::new().unwrap(), 0);
    std::fs::write(&file, input).unwrap();
    let read = transcript::read(file.path(), &mut |episode| {
        signs::assess(&episode);
        acts += episode.acts.len();
        Ok(())
    });
    read.unwrap() && acts > 0
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("transcript", run);
}
