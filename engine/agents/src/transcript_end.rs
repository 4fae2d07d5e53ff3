//! Reads the model's last message from a transcript, for the agents whose last event does not give just that message.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

/// How many bytes at the end of a transcript are read to find the last message.
pub(crate) const TRANSCRIPT_END: usize = 128 << 10;

pub(crate) fn end_of(transcript: &Path) -> io::Result<Vec<u8>> {
    // Accept only a regular file. The path comes from the agent, and reading a pipe might never end.
    let size = Some(transcript.metadata()?)
        .filter(|found| found.is_file())
        .ok_or(io::ErrorKind::InvalidInput)?
        .len();
    let (mut file, mut bytes) = (File::open(transcript)?, Vec::new());
    file.seek(SeekFrom::Start(size.saturating_sub(TRANSCRIPT_END as u64)))?;
    file.read_to_end(&mut bytes).map(|_| bytes)
}

/// Returns the end of `said` that matches the model's last message in a transcript of Gemini CLI.
pub fn last_gemini_message<'a>(transcript: &[u8], said: &'a str) -> Option<&'a str> {
    let content = &records(transcript).find(|record| record["type"] == "gemini")?["content"];
    let parts =
        content.as_array().map(|parts| parts.iter().filter_map(|part| part["text"].as_str()).collect());
    let last: String = parts.or_else(|| content.as_str().map(str::to_owned))?;
    let earlier = said.trim_end().strip_suffix(last.trim()).filter(|_| !last.trim().is_empty())?;
    Some(&said[earlier.len()..])
}

/// The last message in a transcript of Copilot CLI, for the hook at the end of a turn. Copilot CLI writes the file a
/// tenth of a second late, so this waits until the file tells of that very hook.
pub fn last_copilot_message(read: impl Fn() -> Option<Vec<u8>>) -> Option<String> {
    let is_current = |transcript: &Vec<u8>| {
        let hook = records(transcript).find(|record| record["data"]["hookType"].is_string());
        hook.is_some_and(|hook| hook["type"] == "hook.start" && hook["data"]["hookType"] == "agentStop")
    };
    let transcript = (0..20).find_map(|_| {
        std::thread::sleep(Duration::from_millis(50));
        read().filter(is_current)
    })?;
    let record = records(&transcript).find(|record| record["type"] == "assistant.message")?;
    record["data"]["content"].as_str().map(str::to_owned)
}

/// The newest record comes first.
fn records(transcript: &[u8]) -> impl Iterator<Item = Value> {
    transcript.rsplit(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
}
