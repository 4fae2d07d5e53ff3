//! Lets a sandbox ask the user's SSH agent for its keys' public parts and for signatures, and for nothing else.

use std::io::{self, Read, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

/// The variable that names an agent's socket.
pub const VARIABLE: &str = "SSH_AUTH_SOCK";
/// The limit that OpenSSH's agent has too.
const MAX_MESSAGE: u32 = 256 << 10;
const FAILURE: u8 = 5;
const LIST_KEYS: u8 = 11;
const SIGN: u8 = 13;
const EXTENSION: u8 = 27;
/// ssh tells the agent with this which server it speaks to. A key may be limited to some servers.
const SESSION_BIND: &[u8] = b"session-bind@openssh.com";
const USER_AUTHENTICATION: u8 = 50;

/// What a signature is asked for.
#[derive(Debug, PartialEq)]
pub struct Signature {
    /// The key's fingerprint, as `ssh-add -l` prints it.
    pub key: String,
    pub purpose: String,
}

/// Passes the requests of `program` to `agent` until the program leaves. `signing` is called before each signature.
pub fn forward(
    mut program: impl Read + Write,
    mut agent: impl Read + Write,
    signing: impl Fn(Signature),
) -> io::Result<()> {
    loop {
        let request = read(&mut program)?;
        let is_allowed = match request.split_first() {
            Some((&LIST_KEYS, _)) => true,
            Some((&SIGN, fields)) => signature(fields).map(&signing).is_some(),
            Some((&EXTENSION, mut fields)) => take(&mut fields) == Some(SESSION_BIND),
            _ => false,
        };
        let answer = if is_allowed {
            write(&mut agent, &request).and_then(|()| read(&mut agent))?
        } else {
            vec![FAILURE]
        };
        write(&mut program, &answer)?;
    }
}

fn read(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = Some(u32::from_be_bytes(length))
        .filter(|&own| own <= MAX_MESSAGE)
        .ok_or(io::ErrorKind::InvalidData)?;
    let mut message = vec![0; length as usize];
    stream.read_exact(&mut message).map(|()| message)
}

fn write(stream: &mut impl Write, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat())
}

/// Takes one field, which starts with its length, from the front of `fields`.
fn take<'a>(fields: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = fields.split_first_chunk()?;
    let field;
    (field, *fields) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    Some(field)
}

pub(super) fn signature(mut fields: &[u8]) -> Option<Signature> {
    let (key, data) = (take(&mut fields)?, take(&mut fields)?);
    let for_file =
        || Some(format!("for {}", String::from_utf8_lossy(take(&mut data.strip_prefix(b"SSHSIG")?)?)));
    let for_login = || {
        let mut rest = data;
        take(&mut rest)?;
        Some(format!(
            "to log in as {}",
            String::from_utf8_lossy(take(&mut rest.strip_prefix(&[USER_AUTHENTICATION])?)?)
        ))
    };
    let purpose = for_file().or_else(for_login).unwrap_or_else(|| format!("{} bytes", data.len()));
    let digest = ring::digest::digest(&ring::digest::SHA256, key);
    Some(Signature {
        key: format!("SHA256:{}", STANDARD_NO_PAD.encode(digest)),
        purpose: format!("signed {purpose}"),
    })
}
