//! Recognises the files that programs keep credentials in. Every value in such a file is masked, whatever its name.

use bstr::ByteSlice;

use super::secrets::{MASK, mask};
use crate::path::TreePath;

const SECRET_FILES: &str = ".claude.json .credentials.json .dev.vars .envrc .flaskenv .git-credentials .htpasswd .my.cnf .netrc .npmrc \
    .pgpass .pypirc .s3cfg .vault-token auth.json credentials credentials.json credentials.toml gemini-credentials.json \
    gshadow id_dsa id_ecdsa id_ed25519 id_rsa local.settings.json oauth_creds.json service-account.json secrets.json secrets.toml secrets.yaml secrets.yml shadow token";
const SECRET_ENDINGS: &str = ".env .jks .kdbx .key .keystore .p12 .pem .pfx .ppk .tfrc.json .tfstate .tfvars";
const KEY_DIRECTORIES: &str = ".aws .azure .docker .gnupg .kube .password-store .ssh keyrings";
/// The directories in `.config` where programs keep credentials.
const KEY_SETTINGS: &str = "gcloud gh github-copilot glab-cli hub op rclone sops";
const PRINTERS: &str =
    "awk base64 bat cat cd cut echo grep head jq less more nl rg sed sort strings tail tr yq";

fn is_in(list: &str, name: &[u8]) -> bool {
    list.split_whitespace().any(|own| own.as_bytes() == name)
}

pub fn is_for_credentials(path: &TreePath) -> bool {
    let (name, parent) = (path.name(), path.parent().unwrap_or_default());
    let ends_with = |endings: &str| endings.split(' ').any(|ending| name.ends_with(ending.as_bytes()));
    !ends_with(".example .sample .template")
        && (name.strip_prefix(b".env").is_some_and(|rest| !rest.first().is_some_and(u8::is_ascii_alphabetic))
            || ends_with(SECRET_ENDINGS)
            || is_in(SECRET_FILES, name)
            || (parent.name() == ".ssh" && name.starts_with(b"id_") && !ends_with(".pub"))
            || (is_in(".kube .docker gh", parent.name()) && is_in("config config.json hosts.yml", name)))
}

/// Whether a path of the host is, or lies in, a place where programs keep keys and tokens.
pub fn holds_credentials(path: &TreePath) -> bool {
    let parts = Vec::from_iter(path.parts());
    is_for_credentials(path)
        || parts.iter().any(|part| is_in(KEY_DIRECTORIES, part))
        || parts.windows(2).any(|pair| pair[0] == ".config" && is_in(KEY_SETTINGS, pair[1]))
}

/// Returns a function that takes an index into `lines`, the lines of the file at `path`, and returns that line masked.
pub fn mask_lines<'a, Lines: Iterator<Item = &'a str>>(
    path: &TreePath,
    lines: Lines,
) -> impl Fn(usize) -> String + use<'a, Lines> {
    let is_secret = is_for_credentials(path);
    let (mut is_in_key, mut open_quote) = (false, None);
    let mark = |line: &'a str| {
        is_in_key &= !line.contains("-----END");
        let is_hidden = is_in_key || open_quote.is_some();
        is_in_key |= begins_private_key(line.as_bytes()) && !line.contains("-----END");
        open_quote = match (open_quote, line.split_once('=')) {
            (Some(quote), _) => Some(quote).filter(|&quote| !line.contains(quote)),
            (None, Some((_, value))) if is_secret => {
                ['"', '\''].into_iter().find(|&quote| value.starts_with(quote) && !value[1..].contains(quote))
            }
            (None, _) => None,
        };
        (line, is_hidden)
    };
    let marked: Vec<(&str, bool)> = lines.map(mark).collect();
    move |number| {
        let (line, is_hidden) = marked[number];
        match assigned_name(line) {
            _ if is_hidden => MASK.to_owned(),
            _ if !is_secret => mask(line),
            Some(name) => format!("{name}={MASK}"),
            None if line.trim().is_empty() || is_section(line) => mask(line),
            None => MASK.to_owned(),
        }
    }
}

/// The text before `=` in a line such as `export NAME=VALUE`. The line may be commented out or have grep's prefix.
fn assigned_name(line: &str) -> Option<&str> {
    let (start, value) = line.split_once('=')?;
    let name = start.rsplit(':').next()?.trim_start_matches(['#', ' ']).trim_start_matches("export ").trim();
    let is_name = (1..64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-/".contains(&byte));
    // Base64 data can end in `=` padding, which must not be mistaken for an assignment.
    (is_name && !start.contains(['"', '@']) && !value.trim_matches('=').is_empty()).then_some(start)
}

/// Whether the first line of `text` starts a private key in PEM format.
pub fn begins_private_key(text: &[u8]) -> bool {
    text.lines()
        .next()
        .is_some_and(|line| line.contains_str("-----BEGIN") && line.contains_str("PRIVATE KEY"))
}

/// Masks the output of the command `line`, if the command names a credential file. If the command only prints files,
/// the whole output is masked. Otherwise only the value of each `NAME=VALUE` is masked.
pub fn mask_printed(line: &str, printed: String) -> String {
    let words = line.split(|c: char| c.is_whitespace() || "'\"<>|;&()=:".contains(c));
    let mut paths = words.map(|word| TreePath::default().join(word.trim_end_matches('*')));
    let Some(path) = paths.find(is_for_credentials) else { return printed };
    let mut programs =
        line.split([';', '|', '&', '\n']).filter_map(|command| command.split_whitespace().next());
    let only_prints = programs.all(|program| is_in(PRINTERS, program.as_bytes()));
    let masked = mask_lines(&path, printed.lines());
    let line = |(number, line): (usize, &str)| match only_prints || assigned_name(line).is_some() {
        true => masked(number) + "\n",
        false => format!("{line}\n"),
    };
    printed.lines().enumerate().map(line).collect()
}

fn is_section(line: &str) -> bool {
    line.starts_with('[') && line.trim_end().ends_with(']') && !line.contains('"')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nor_is_one_that_a_command_prints_from_it() {
        let printed =
            |line| mask_printed(line, ".env:2:export A=b\ndb:5432:made-up\n2 failed, retries=2\n".to_owned());
        assert_eq!(
            printed(". ./.env && make"),
            ".env:2:export A=***\ndb:5432:made-up\n2 failed, retries=2\n"
        );
        assert_eq!(printed("cd web; grep -n . .env* .pgpass | head"), ".env:2:export A=***\n***\n***\n");
        assert!(printed("cat .env.example .environment.ts").contains("A=b"));
    }

    #[test]
    fn no_value_of_a_credential_file_is_shown() {
        let text = "# mail\nSMTP=made-up\n#OLD=made-up\n[default]\n{\"a\": \"made-up=1\"}\nmadeup==\nhttps://a:made-up@b?c=d\nA=\"x\nmade=up\"\nB=1";
        let masked = mask_lines(&TreePath::default().join(".env.local"), text.lines());
        assert_eq!(
            Vec::from_iter((0..10).map(masked)),
            ["***", "SMTP=***", "#OLD=***", "[default]", "***", "***", "***", "A=***", "***", "B=***"]
        );
    }
}
