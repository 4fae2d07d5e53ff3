//! Adds and removes belay's entries in an agent's settings. The rest of a file is kept, including comments and layout.

use std::io;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_base::quoting::quote;
use belay_base::sys::files::sync;
use belay_net::secrets::stored::Document;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;
use bstr::ByteSlice;
use jsonc_parser::cst::{CstInputValue, CstNode, CstObject, CstRootNode};
use jsonc_parser::{ParseOptions, json};
use semver::Version;
use serde::Serialize;

use crate::event::BEFORE_SKILL;
use crate::json::text;
use crate::known::facts::{Facts, Layout, Server};
use crate::known::{Agent, Profile};

pub(crate) const MAX_SETTINGS: u64 = 4 << 20;
/// A hook's timeout in seconds. An agent runs the command anyway when its hook times out, so the hook gives up a little
/// earlier, after [`WAIT`].
const TIMEOUT: u32 = 300;
const WAIT: u32 = TIMEOUT - 10;
/// The longest timeout that Codex allows, in seconds, for the end of a session or for an interrupt.
const PARTING_TIMEOUT: u32 = 3;
const CLAUDE_LOCAL: &str = "settings.local.json";
/// Before this version, Claude Code drops all the hooks in a file if the file names an event that it does not know.
const CLAUDE_SKIPS_UNKNOWN_EVENTS: Version = Version::new(2, 1, 101);
const NEWER_CLAUDE_EVENTS: [&str; 3] = ["Interrupt", "StopFailure", BEFORE_SKILL];
/// In a machine, [`NEWER_CLAUDE_EVENTS`] go into this separate file.
const CLAUDE_DROP_IN: &str = "etc/claude-code/managed-settings.d/belay.json";
/// The system-wide settings of opencode, which name belay's plugin.
const PLUGIN_LIST: &str = "etc/opencode/opencode.json";
const SERVERS: &str = "mcpServers";

/// The result of installing or removing belay's entries in one settings file.
#[derive(Clone, Debug, Serialize)]
pub struct Installed {
    pub agent: Agent,
    #[serde(serialize_with = "belay_base::path::as_lossy_text")]
    pub path: PathBuf,
    pub changed: bool,
    /// What the user must change before the agent calls the hooks.
    pub warning: Option<String>,
}

/// Whether an agent calls belay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HookState {
    Missing,
    /// The agent's settings have belay's hooks, but turn all hooks off.
    Disabled,
    /// An older belay installed the hooks, for only some of the agent's tools.
    Outdated,
    Installed,
}

impl Agent {
    /// The state of belay's hooks, according to the agent's settings in `directory`.
    pub fn hook_state(self, directory: &Path) -> HookState {
        let files = [self.hooks_file(directory), directory.join(CLAUDE_LOCAL)];
        let Some(text) =
            files.iter().filter_map(|file| std::fs::read(file).ok()).find(|text| self.is_hook(text))
        else {
            return HookState::Missing;
        };
        let settings = Document::parse(&files[0], &text).map(|own| own.tree).unwrap_or_default();
        let mut before_tools =
            settings["hooks"][self.facts().hooks.events[0]].as_array().into_iter().flatten();
        match self.off_switch(directory) {
            Some(_) => HookState::Disabled,
            None if before_tools
                .any(|entry| entry["matcher"].is_string() && self.is_hook(entry.to_string().as_bytes())) =>
            {
                HookState::Outdated
            }
            None => HookState::Installed,
        }
    }

    /// The file that lists hooks, in the agent's `directory`.
    pub fn hooks_file(self, directory: &Path) -> PathBuf {
        directory.join(self.facts().hooks.file)
    }

    /// Makes the agent call `program` for each event. `directory` holds the agent's settings for a user or a project.
    pub fn install_hooks(self, directory: &Path, program: &Path, profile: &Profile) -> Result<Installed> {
        let mut events = self.facts().hooks.events.to_vec();
        let is_old = self == Self::Claude
            && claude_version(profile).is_some_and(|own| own < CLAUDE_SKIPS_UNKNOWN_EVENTS);
        events.retain(|event| !is_old || !NEWER_CLAUDE_EVENTS.contains(event));
        let path = self.hooks_file(directory);
        let file = self.change(&path, |old| self.with_hooks(old, &events, program))?;
        let warning = self.off_switch(directory).map(|switch| {
            format!("{self} runs no hooks, and nothing is saved, while its settings have {switch}")
        });
        Ok(Installed { warning, ..file })
    }

    /// The setting in `directory` that turns all hooks off, in words.
    fn off_switch(self, directory: &Path) -> Option<String> {
        let (pointer, off) = self.facts().hooks.off_switch?;
        let files = [CLAUDE_LOCAL, self.facts().sign_in.preferences.first()?];
        let value = files
            .iter()
            .find_map(|file| Document::read(&directory.join(file))?.tree.pointer(pointer)?.as_bool())?;
        (value == off).then(|| format!("{} set to {off}", pointer[1..].replace('/', ".")))
    }

    /// Returns the content of the agent's hooks file with belay's hooks in it.
    fn with_hooks(self, old: &[u8], events: &[&str], program: &Path) -> Result<Vec<u8>, String> {
        match self.facts().hooks.layout {
            Layout::Plugin(_) if !old.is_empty() && !self.is_hook(old) => {
                Err("another plugin has that name, and must be renamed".to_owned())
            }
            Layout::Plugin(text) => {
                let command = serde_json::Value::from(self.command(program)).to_string();
                Ok(text.replace("BELAY_HOOK_COMMAND", &command).into_bytes())
            }
            _ => rewrite(old, |root| self.add_hooks(root, events, program)),
        }
    }

    /// Removes everything that belay has added. The first result is for the file that
    /// [`install_hooks`](Self::install_hooks) changes.
    pub fn remove_hooks(self, directory: &Path) -> Result<Vec<Installed>> {
        let (facts, path) = (self.facts(), self.hooks_file(directory));
        if matches!(facts.hooks.layout, Layout::Plugin(_)) {
            return Ok(vec![
                self.change(&path, |old| Ok(if self.is_hook(old) { Vec::new() } else { old.to_vec() }))?,
            ]);
        }
        let other = match facts.server {
            Server::File(file) if file != facts.hooks.file => Some(file),
            _ => (self == Self::Claude).then_some(CLAUDE_LOCAL),
        };
        let remove = |root: &CstObject| {
            self.drop_hooks(root);
            let servers = root.object_value(SERVERS);
            if let Some(own) = servers.as_ref().and_then(|servers| servers.get("belay")) {
                own.remove();
                drop_if_empty(root, SERVERS);
            }
            Some(())
        };
        std::iter::once(facts.hooks.file)
            .chain(other)
            .map(|file| self.edit(&directory.join(file), remove))
            .collect()
    }

    /// Adds belay's MCP server to the settings, for the agents that accept no MCP server on their command line.
    pub(crate) fn install_server(self, directory: &Path, program: &Path) -> Result<Option<Installed>> {
        let Server::File(file) = self.facts().server else { return Ok(None) };
        self.edit(&directory.join(file), |root| self.add_server(root, program)).map(Some)
    }

    /// The files of a machine that get hooks, each with its events.
    pub(crate) fn system_files(self) -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
        let hooks = &self.facts().hooks;
        let is_newer = |event: &&str| self == Self::Claude && NEWER_CLAUDE_EVENTS.contains(event);
        let (newer, others): (Vec<_>, Vec<_>) = hooks.events.iter().copied().partition(is_newer);
        let second = match hooks.layout {
            Layout::Plugin(_) => Some(PLUGIN_LIST),
            _ => (!newer.is_empty()).then_some(CLAUDE_DROP_IN),
        };
        std::iter::once((hooks.system_file, others)).chain(second.map(|path| (path, newer)))
    }

    /// Returns `settings`, the content of one of the [`system_files`](Self::system_files), with belay's entries added.
    pub(crate) fn wire(
        self,
        settings: &[u8],
        path: &str,
        events: &[&str],
        program: &Path,
    ) -> Result<Vec<u8>> {
        let Facts { hooks, server, .. } = self.facts();
        let name_plugin = |root: &CstObject| {
            let (plugins, own) =
                (root.array_value_or_create("plugin")?, format!("file:///{}", hooks.system_file));
            let is_named =
                plugins.elements().iter().any(|plugin| plugin.to_serde_value() == Some(own.as_str().into()));
            (!is_named).then(|| plugins.append(own.into()));
            Some(())
        };
        let wired = match path {
            PLUGIN_LIST => rewrite(settings, name_plugin),
            _ if *server == Server::File(hooks.file) => rewrite(settings, |root| {
                self.add_hooks(root, events, program).and(self.add_server(root, program))
            }),
            _ => self.with_hooks(settings, events, program),
        };
        wired.map_err(|problem| unusable(&Path::new("/").join(path), &problem))
    }

    /// The shell line that calls belay's hook.
    fn command(self, program: &Path) -> String {
        // The hook must not block the agent if belay's program is missing or was killed.
        let otherwise = if self == Self::Cursor { r#"echo '{"permission":"allow"}'"# } else { "true" };
        let program = quote(program.as_os_str().as_encoded_bytes());
        format!("{program} hook {} --wait {WAIT} || {otherwise}", self.name())
    }

    /// No entry has a matcher, so calls of tools that the agent gains later are saved too.
    fn entry(self, event: &str, program: &Path) -> CstInputValue {
        let command = self.command(program);
        let seconds = if event == "SessionEnd" || (self, event) == (Self::Codex, "Interrupt") {
            PARTING_TIMEOUT
        } else {
            TIMEOUT
        };
        let milliseconds = seconds * 1000;
        let fields: Vec<(&str, CstInputValue)> = match self.facts().hooks.layout {
            Layout::Flat { command: "command", timeout } => {
                vec![("command", command.into()), (timeout, seconds.into())]
            }
            Layout::Flat { command: name, timeout } => {
                vec![("type", "command".into()), (name, command.into()), (timeout, seconds.into())]
            }
            Layout::NamedGroups => vec![(
                "hooks",
                json!([{"name": "belay", "type": "command", "command": command, "timeout": milliseconds}]),
            )],
            _ => vec![("hooks", json!([{"type": "command", "command": command, "timeout": seconds}]))],
        };
        CstInputValue::Object(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    /// Adds belay's hooks. Returns `None` if the settings do not have the structure that the agent expects.
    fn add_hooks(self, root: &CstObject, events: &[&str], program: &Path) -> Option<()> {
        if matches!(self.facts().hooks.layout, Layout::Flat { .. }) && root.get("version").is_none() {
            root.append("version", 1.into());
        }
        let hooks = root.object_value_or_create("hooks")?;
        for &event in events {
            let entries = hooks.array_value_or_create(event)?;
            let earlier = entries.elements();
            let added = entries.append(self.entry(event, program));
            // Codex asks for approval again when a hook changes position, so a correct entry stays where it is.
            let same = earlier.iter().position(|entry| entry.to_serde_value() == added.to_serde_value());
            same.into_iter().for_each(|_| added.clone().remove());
            earlier
                .into_iter()
                .enumerate()
                .filter(|(place, _)| Some(*place) != same)
                .for_each(|(_, entry)| _ = self.drop_own(entry));
            entries.ensure_multiline();
        }
        Some(())
    }

    fn drop_hooks(self, root: &CstObject) {
        let mut has_dropped = false;
        for event in root.object_value("hooks").map(|hooks| hooks.properties()).unwrap_or_default() {
            let Some(entries) = event.array_value() else { continue };
            if entries.elements().into_iter().filter(|entry| self.drop_own(entry.clone())).count() > 0 {
                has_dropped = true;
                entries.elements().is_empty().then(|| event.remove());
            }
        }
        has_dropped.then(|| drop_if_empty(root, "hooks"));
    }

    /// Removes belay's hooks from `entry`, and returns whether it had any. The user's hooks in the same group stay.
    fn drop_own(self, entry: CstNode) -> bool {
        let is_own = |handler: &CstNode| {
            handler.to_serde_value().is_some_and(|handler| {
                text(&handler, &["command", "bash"]).is_some_and(|line| self.is_hook(line.as_bytes()))
            })
        };
        let group = entry.as_object().and_then(|group| group.array_value("hooks"));
        let handlers = group.map_or_else(|| vec![entry.clone()], |group| group.elements());
        let (own, others): (Vec<_>, Vec<_>) = handlers.into_iter().partition(is_own);
        let has_own = !own.is_empty();
        if has_own && others.is_empty() {
            entry.remove()
        } else {
            own.into_iter().for_each(CstNode::remove)
        }
        has_own
    }

    fn is_hook(self, text: &[u8]) -> bool {
        text.find_iter(&format!(" hook {}", self.name())).any(|at| {
            text[..at]
                .rsplit(|byte| b"/ ".contains(byte))
                .next()
                .is_some_and(|program| program.contains_str("belay"))
        })
    }

    fn add_server(self, root: &CstObject, program: &Path) -> Option<()> {
        let (servers, program, actor) =
            (root.object_value_or_create(SERVERS)?, program.display().to_string(), self.name());
        let server = json!({"command": (program.as_str()), "args": ["mcp", "serve", "--actor", actor]});
        match servers.get("belay") {
            Some(own) if own.to_serde_value().is_some_and(|own| own["command"] == program) => {}
            Some(own) => own.set_value(server),
            None => _ = servers.append("belay", server),
        }
        Some(())
    }

    fn edit(self, path: &Path, change: impl FnOnce(&CstObject) -> Option<()>) -> Result<Installed> {
        self.change(path, |old| rewrite(old, change))
    }

    /// Replaces the file at `path` by what `change` makes of its content. A file that is left blank is removed.
    fn change(self, path: &Path, change: impl FnOnce(&[u8]) -> Result<Vec<u8>, String>) -> Result<Installed> {
        // Follow symbolic links, since settings files often link into a dotfiles repository.
        let file = path
            .canonicalize()
            .or_else(|_| path.read_link().map(|target| path.with_file_name("").join(target)));
        let file = file.unwrap_or_else(|_| path.to_owned());
        let old = match std::fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.doing(format_args!("read {}", path.display()))?,
        };
        let new = change(&old).map_err(|problem| unusable(path, &problem))?;
        let changed = new != old && !(is_blank(&new) && is_blank(&old));
        if changed && is_blank(&new) && !path.is_symlink() {
            std::fs::remove_file(&file).doing(format_args!("remove {}", path.display()))?;
        } else if changed {
            replace(&file, &new).doing(format_args!("write {}", path.display()))?;
        }
        Ok(Installed { agent: self, path: path.to_owned(), changed, warning: None })
    }
}

/// The installed version of Claude Code. `None` if it is not on the user's `PATH`.
fn claude_version(profile: &Profile) -> Option<Version> {
    let mut command = std::process::Command::new("claude");
    command.arg("--version").env_clear().envs(&profile.variables).env("PATH", profile.variable("PATH")?);
    String::from_utf8_lossy(&command.output().ok()?.stdout).split_whitespace().next()?.parse().ok()
}

pub(crate) fn rewrite(
    settings: &[u8],
    change: impl FnOnce(&CstObject) -> Option<()>,
) -> Result<Vec<u8>, String> {
    let whole = std::str::from_utf8(settings).map_err(|_| "it is not UTF-8")?;
    let text = whole.trim_start_matches('\u{feff}');
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    let root = CstRootNode::parse(text, &options).map_err(|error| error.to_string())?;
    root.object_value_or_create()
        .as_ref()
        .and_then(change)
        .ok_or("its JSON does not have the shape of settings")?;
    Ok(format!("{}{root}", &whole[..whole.len() - text.len()]).into_bytes())
}

fn drop_if_empty(root: &CstObject, name: &str) {
    let is_empty = root.object_value(name).is_some_and(|object| object.properties().is_empty());
    root.get(name).filter(|_| is_empty).into_iter().for_each(|property| property.remove());
}

/// Whether the settings mean the same as having no file at all.
fn is_blank(settings: &[u8]) -> bool {
    let bare: Vec<u8> = settings.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
    matches!(&bare[..], b"" | b"{}" | br#"{"version":1}"#)
}

/// Replaces `file` atomically, since an agent may read it at any moment.
fn replace(file: &Path, content: &[u8]) -> io::Result<()> {
    let directory = file.with_file_name("");
    std::fs::create_dir_all(&directory)?;
    let mut staged =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o644)).tempfile_in(directory)?;
    if let Ok(old) = file.metadata() {
        rustix::fs::access(file, rustix::fs::Access::WRITE_OK)?;
        staged.as_file().set_permissions(old.permissions())?;
    }
    staged.write_all(content)?;
    sync(staged.as_file())?;
    Ok(staged.persist(file).map(drop)?)
}

fn unusable(path: &Path, problem: &str) -> Error {
    Error::new(ErrorKind::Config, format!("cannot change {}: {problem}", path.display()))
        .with_hint("it was left as it is; mend it and try again")
}

/// Whether `entry`, at `path`, has belay's hooks and is a file that an agent may read hooks from, directly or through a
/// link.
pub(crate) fn is_hooked_settings(path: &TreePath, view: &FolderView, entry: &Entry) -> Result<bool> {
    let name = path.name();
    let is_settings = (name.ends_with(b".json")
        && (name.contains_str("settings") || name.contains_str("hooks")))
        || name.starts_with(b"belay.js");
    if !is_settings || !matches!(entry.body, Body::File { size: ..=MAX_SETTINGS, .. }) {
        return Ok(false);
    }
    view.read(entry).map(|text| Agent::ALL.iter().any(|agent| agent.is_hook(&text)))
}
