//! Masks what looks like a credential, before a text is stored anywhere.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use crate::path::TreePath;

pub(crate) const MASK: &str = "***";
const NAME: &str = r"[\w.-]*(?:token|secret|passw(?:or)?d|passphrase|_pass|_pwd|api[_-]?key|access[_-]?key|private[_-]?key|credentials?)(?:[_-]?(?:key|id|value|base))*";
/// One word of a shell, or one JSON string. A variable or a substitution only names a secret, and a quote with a
/// blank behind it ends a word.
const VALUE: &str = r#"(?:'\\''[^']*'\\''|\\?"[^"$\s][^"]*"|'[^'\s][^']*'|[^\s"'$;&|<>=-][^\s"';&|]*)"#;
const BARE: &str = r#"[^\s"'$][^\s"']*"#;
const NAMED: &str = "token secret pass _pwd key credential identified";
const SECRET_FILES: &str =
    ".netrc .pgpass .npmrc .pypirc .git-credentials credentials .credentials.json auth.json";
const KEY_FILES: &str = ".claude.json .my.cnf .s3cfg .vault-token credentials.json credentials.toml gshadow id_dsa \
    id_ecdsa id_ed25519 id_rsa oauth_creds.json shadow token";
const KEY_ENDINGS: &str = ".jks .kdbx .key .keystore .p12 .pem .pfx .tfrc.json";
const KEY_DIRECTORIES: &str = ".aws .azure .docker .gnupg .kube .password-store .ssh keyrings";
/// Directories in `.config`.
const KEY_SETTINGS: &str = "gcloud gh github-copilot glab-cli hub op rclone sops";

/// The secret is what lies between the first group and the second, if there is one.
struct Pattern {
    /// Words in lower case, of which every match has one. Compiling all patterns would take much of a hook's time.
    cues: &'static str,
    regex: LazyLock<Regex>,
}

macro_rules! patterns {
    ($($cues:expr => $source:literal,)*) => {
        [$(Pattern { cues: $cues, regex: LazyLock::new(|| Regex::new(&format!($source)).expect("the patterns are valid")) }),*]
    };
}

static PATTERNS: [Pattern; 10] = patterns! {
    "-----begin" => r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?s:.*?)(?:-----END [A-Z ]*-----|$)",
    "://" => r#"(://[^/\s:@]*:)[^/\s"'$][^/\s"']*(@)"#,
    "authorization: bearer key: token:" => r"(?i)(authorization:\s*(?:basic|token)\s+|\bbearer\s+|\b\w+-[\w-]*(?:key|token):\s*){BARE}",
    "authorization:" => r#"(?i)(authorization:\s*){BARE}(["']|$)"#,
    "cookie:" => r#"(?i)(cookie:\s*)[^\s"'$][^"'\n]*"#,
    NAMED => r#"(?i)(\b{NAME}(?:=|\\?"\s*:\s*)|--{NAME}\s+|secret_access_key\s+|\b(?:password|identified by)\s+\B){VALUE}"#,
    NAMED => r"(?im)(^[ \t-]*{NAME}(?::[ \t]+|[ \t]+=[ \t]*)){VALUE}",
    "_key= sshpass mysql mariadb redis-cli login" => r"(\b[A-Z0-9_]+_KEY=|\b(?:sshpass\b[^|;&]*?\s-p\s*|(?:mysql|mysqldump|mariadb)\b[^|;&]*?\s-p|redis-cli\b[^|;&]*?\s-a\s+|login\b[^|;&]*?\s-p\s+)){VALUE}",
    "curl" => r#"(\bcurl\b[^|;&]*?\s(?:-u|--user)[ =]?["']?[^\s:"']*:){BARE}"#,
    "sk- k_live_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xox hf_ aiza npm_ akia asia eyj" => r"()\b(?:(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|AIza)[\w-]{{20,}}|npm_[A-Za-z0-9]{{36}}|A[KS]IA[A-Z0-9]{{16}}|eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*)",
};

pub(crate) fn mask(text: &str) -> String {
    let replace = |found: &Captures| {
        let (before, rest) = (&found[1], &found[0][found[1].len()..]);
        let is_port_pair = rest
            .split_once(':')
            .is_some_and(|ports| [ports.0, ports.1].iter().all(|port| port.parse::<u16>().is_ok()));
        match before.starts_with("--no-") || is_port_pair {
            true => found[0].to_owned(),
            false => format!("{before}{MASK}{}", found.get(2).map_or("", |after| after.as_str())),
        }
    };
    let lower = text.to_ascii_lowercase();
    let cued = PATTERNS.iter().filter(|pattern| pattern.cues.split(' ').any(|cue| lower.contains(cue)));
    cued.fold(text.to_owned(), |text, pattern| pattern.regex.replace_all(&text, replace).into_owned())
}

/// For a value whose name may say that it is a credential.
pub(crate) fn mask_named(name: &str, value: &str) -> String {
    let name = name.to_ascii_lowercase();
    let is_secret = name.ends_with("authorization")
        || name.ends_with("cookie")
        || mask(&format!("{name}=value")).ends_with(MASK);
    if is_secret { MASK.to_owned() } else { mask(value) }
}

pub(crate) fn is_for_credentials(file_name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(file_name);
    let is_example = [".example", ".sample", ".template"].iter().any(|ending| name.ends_with(ending));
    !is_example
        && (name.starts_with(".env")
            || name.ends_with(".env")
            || SECRET_FILES.split(' ').any(|own| own == name))
}

/// Whether a path of the host is, or lies in, a place where programs keep keys and tokens.
pub(crate) fn holds_credentials(path: &TreePath) -> bool {
    let is_in = |list: &str, name: &[u8]| list.split_whitespace().any(|own| own.as_bytes() == name);
    let (parts, name) = (Vec::from_iter(path.parts()), path.name());
    is_for_credentials(name)
        || is_in(KEY_FILES, name)
        || KEY_ENDINGS.split(' ').any(|ending| name.ends_with(ending.as_bytes()))
        || parts.iter().any(|part| is_in(KEY_DIRECTORIES, part))
        || parts.windows(2).any(|pair| pair[0] == ".config" && is_in(KEY_SETTINGS, pair[1]))
}

/// Gives each line of a file by its number, masked. In a file that is for credentials, every value is one.
pub(crate) fn mask_lines<'a>(
    file_name: &[u8],
    lines: impl Iterator<Item = &'a str>,
) -> impl Fn(usize) -> String {
    let is_secret = is_for_credentials(file_name);
    let mut is_in_key = false;
    let mark = |line: &'a str| {
        is_in_key &= !line.contains("-----END");
        let was_in_key = is_in_key;
        is_in_key |=
            line.contains("-----BEGIN") && line.contains("PRIVATE KEY") && !line.contains("-----END");
        (line, was_in_key)
    };
    let marked: Vec<(&str, bool)> = lines.map(mark).collect();
    move |number| match marked[number] {
        (_, true) => MASK.to_owned(),
        (line, _) if !is_secret || line.trim().is_empty() || line.starts_with(['#', '[']) => mask(line),
        (line, _) => format!(
            "{}{MASK}",
            line.split_once('=')
                .filter(|(name, _)| name.len() < 64)
                .map_or("", |(name, _)| &line[..=name.len()])
        ),
    }
}
