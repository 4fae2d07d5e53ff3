//! The paths of the host that a container does not see.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use belay_base::masking::mask;
use belay_base::path::{host_path, resolved};

use super::spec::ContainerSpec;

/// Where programs keep keys, tokens, cookies and typed commands, in the home directory.
const IN_HOME: &str = ".ssh .gnupg .aws .azure .kube .docker .oci .netrc .git-credentials .pgpass .my.cnf .mylogin.cnf .s3cfg .boto \
    .vault-token .password-store .pki .pypirc .Xauthority .ICEauthority .mozilla .thunderbird .librewolf .1password .fly .terraformrc \
    .terraform.d/credentials.tfrc.json .cargo/credentials .cargo/credentials.toml .gem/credentials .composer/auth.json \
    .m2/settings-security.xml .cache/huggingface/token .cache/huggingface/stored_tokens .huggingface/token .var/app snap/firefox \
    snap/chromium snap/thunderbird .bash_history .zsh_history .zhistory .histfile .sh_history .history .python_history \
    .node_repl_history .psql_history .mysql_history .sqlite_history .rediscli_history .irb_history .claude/backups .claude.json.backup \
    .claude/settings.json.bak .claude/settings.json.backup .codex/.credentials.json .gemini/mcp-oauth-tokens.json \
    .qwen/mcp-oauth-tokens.json";

/// The same in `~/.config`.
const IN_SETTINGS: &str = "gh hub glab-cli gcloud github-copilot git/credentials containers/auth.json helm/registry op rclone sops doctl \
    hcloud netlify configstore composer/auth.json pypoetry/auth.toml google-chrome google-chrome-beta chromium BraveSoftware \
    microsoft-edge vivaldi opera mozilla Slack discord Signal 1Password Bitwarden keepassxc zsh/.zsh_history belay";

/// The same in `~/.local/share`.
const IN_DATA: &str = "keyrings kwalletd pki fish/fish_history atuin gem/credentials uv/credentials com.vercel.cli opencode/mcp-auth.json belay";

/// Settings in the home that tools need, and that may hold a registry's token. A container gets them without it.
pub(super) const FILTERED: [&str; 8] = [
    ".env",
    ".npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    ".bunfig.toml",
    ".pip/pip.conf",
    ".config/pip/pip.conf",
    ".gradle/gradle.properties",
];

/// Variables that move one of those places, each with the paths to hide below its value.
const MOVED_BY: [(&str, &str); 17] = [
    ("XDG_RUNTIME_DIR", "."),
    ("XDG_CONFIG_HOME", IN_SETTINGS),
    ("XDG_DATA_HOME", IN_DATA),
    ("SSH_AUTH_SOCK", "."),
    ("XAUTHORITY", "."),
    ("GNUPGHOME", "."),
    ("KUBECONFIG", "."),
    ("DOCKER_CONFIG", "."),
    ("AWS_SHARED_CREDENTIALS_FILE", "."),
    ("GOOGLE_APPLICATION_CREDENTIALS", "."),
    ("CLOUDSDK_CONFIG", "."),
    ("GH_CONFIG_DIR", "."),
    ("PASSWORD_STORE_DIR", "."),
    ("PGPASSFILE", "."),
    ("NETRC", "."),
    ("HISTFILE", "."),
    ("CARGO_HOME", "credentials credentials.toml"),
];

fn below<'a>(directory: &'a Path, names: &'a str) -> impl Iterator<Item = PathBuf> {
    names.split_whitespace().map(|name| directory.join(name).components().collect())
}

/// The places of credentials that this process's environment names.
pub(super) fn named_by_variables() -> Vec<PathBuf> {
    let named = |(variable, names): &(&str, &str)| {
        let values = Vec::from_iter(std::env::split_paths(&std::env::var_os(variable).unwrap_or_default()));
        Vec::from_iter(
            values.iter().filter(|value| value.is_absolute()).flat_map(|value| below(value, names)),
        )
    };
    MOVED_BY.iter().flat_map(named).collect()
}

/// The text of a [`FILTERED`] file without its lines that hold credentials.
pub(super) fn without_credentials(text: &str) -> String {
    let is_harmless = |line: &&str| {
        let name = line.split(['=', ' ']).find(|word| !word.is_empty()).unwrap_or_default().to_lowercase();
        mask(line) == *line
            && !["_auth", "authident", "token", "password"].iter().any(|word| name.contains(word))
    };
    text.split_inclusive('\n').filter(is_harmless).collect()
}

impl ContainerSpec {
    /// The host paths to hide, none below another. For a symbolic link, both the link and its target are hidden.
    pub(super) fn hidden_paths(&self) -> BTreeSet<PathBuf> {
        let (home, ties) = (host_path(&self.host.real_home), &self.host);
        let (settings, data) = (home.join(".config"), home.join(".local/share"));
        let usual = below(home, IN_HOME).chain(below(&settings, IN_SETTINGS)).chain(below(&data, IN_DATA));
        let named =
            self.withheld_logins().chain(ties.hidden.iter().map(|path| host_path(path))).map(Path::to_owned);
        let (mut hidden, mut parents) = (BTreeSet::new(), HashMap::new());
        for path in usual.chain(named) {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            let (parent, exists) = resolve(parent, &mut parents);
            let path = parent.join(name);
            hidden.extend((exists && path.is_symlink()).then(|| resolved(&path)));
            hidden.insert(path);
        }
        // A variable may name anything, and a history may be a link to `/dev/null`.
        hidden.retain(|path| !home.starts_with(path) && !path.starts_with("/dev"));
        let shared = self
            .folders
            .iter()
            .map(|own| own.place.as_bytes())
            .chain(ties.read_only.iter().map(|path| path.as_slice()));
        shared.for_each(|path| expose(&mut hidden, host_path(path)));
        hidden
            .iter()
            .filter(|path| !path.ancestors().skip(1).any(|above| hidden.contains(above)))
            .cloned()
            .collect()
    }

    /// The [`FILTERED`] files that exist and have credentials, each with the text to show in its place.
    pub(super) fn filtered_files(&self) -> Vec<(PathBuf, String)> {
        let filter = |name: &&str| {
            let path = host_path(&self.host.real_home).join(name);
            let text = belay_base::text::Text::of(&std::fs::read(&path).ok()?).string;
            let is_shared = self.host.read_only.iter().any(|own| host_path(own) == resolved(&path));
            Some((resolved(&path), without_credentials(&text)))
                .filter(|(_, left)| *left != text && !is_shared)
        };
        FILTERED.iter().filter_map(filter).collect()
    }
}

/// Resolves the links in `directory`, and says whether it exists. This runs for each step, so it looks at no path twice.
fn resolve(directory: &Path, known: &mut HashMap<PathBuf, (PathBuf, bool)>) -> (PathBuf, bool) {
    if let Some(found) = known.get(directory) {
        return found.clone();
    }
    let found = match directory.parent().zip(directory.file_name()) {
        Some((parent, name)) => {
            let (parent, exists) = resolve(parent, known);
            let path = parent.join(name);
            match exists.then(|| path.symlink_metadata()) {
                Some(Ok(own)) if own.is_symlink() => (resolved(&path), true),
                own => (path, matches!(own, Some(Ok(_)))),
            }
        }
        None => (resolved(directory), true),
    };
    known.entry(directory.to_owned()).or_insert(found).clone()
}

/// Stops hiding `shared`. If it is in a hidden directory, all else in there stays hidden.
fn expose(hidden: &mut BTreeSet<PathBuf>, shared: &Path) {
    for above in Vec::from_iter(shared.ancestors()).into_iter().rev() {
        if hidden.remove(above) && above != shared {
            hidden.extend(above.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
}

#[test]
fn a_registry_stays_and_its_token_goes() {
    let text = "prefix=~/.npm-global\r\n//r.example/:_authToken=abc\nregistry=https://r.example/\n  npmAuthToken: x\n\
                index-url = https://me:hunter22@r.example/simple\n_password = eA==\n";
    assert_eq!(without_credentials(text), "prefix=~/.npm-global\r\nregistry=https://r.example/\n");
}
