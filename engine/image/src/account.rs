//! The user, working directory and environment that programs in a machine run with.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use belay_base::error::{Error, Result};
use belay_base::path::TreePath;
use belay_tree::files::Files;
use belay_wire::{Attachment, Program, User};
use serde::{Deserialize, Serialize};

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_TABLE: u64 = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub user: User,
    pub name: String,
    pub home: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Defaults {
    pub env: Vec<(String, String)>,
    pub workdir: TreePath,
    pub account: Account,
    /// Only an evaluation runs this.
    #[serde(default)]
    pub entrypoint: Vec<String>,
}

impl Account {
    /// Looks up `wanted`, written `USER` or `USER:GROUP`, in the machine's files. Each part is a name or a number.
    pub fn find(files: &Files, wanted: &str) -> Result<Self> {
        let table = |path: &str| {
            let text = files.read_path(&TreePath::machine_root().join(path), MAX_TABLE)?.unwrap_or_default();
            let fields = |line: &str| line.split(':').map(str::to_owned).collect();
            Ok::<Vec<Vec<String>>, Error>(String::from_utf8_lossy(&text).lines().map(fields).collect())
        };
        let (users, groups) = (table("etc/passwd")?, table("etc/group")?);
        let number = |row: &[String], index: usize| row.get(index)?.parse::<u32>().ok();
        let unknown = |kind: &str, name: &str| {
            Error::usage(format!("the machine has no {kind} named {name:?}"))
                .with_hint("give a name that it has, or a number")
        };
        let parse = |text: &str| {
            if text == "root" { Some(0) } else { text.parse().ok().filter(|&id| id != u32::MAX) }
        };
        let (user, group) =
            wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let row = users
            .iter()
            .find(|row| row[0] == user || number(row, 2).is_some_and(|uid| Some(uid) == parse(user)));
        let uid = row.and_then(|row| number(row, 2)).or(parse(user)).ok_or_else(|| unknown("user", user))?;
        let name = row.map_or(if uid == 0 { "root" } else { user }, |row| &row[0]);
        let (gid, others) = match group {
            Some(group) => {
                let listed = groups.iter().find(|row| row[0] == group).and_then(|row| number(row, 2));
                (listed.or(parse(group)).ok_or_else(|| unknown("group", group))?, Vec::new())
            }
            None => {
                let has_member = |row: &&Vec<String>| {
                    row.get(3).is_some_and(|members| members.split(',').any(|member| member == name))
                };
                (
                    row.and_then(|row| number(row, 3)).unwrap_or(0),
                    groups.iter().filter(has_member).filter_map(|row| number(row, 2)).collect(),
                )
            }
        };
        let home = row.and_then(|row| row.get(5)).cloned().unwrap_or_else(|| "/".to_owned());
        Ok(Self { user: User { uid, gid, groups: others }, name: name.to_owned(), home })
    }
}

impl Defaults {
    pub fn workdir(&self) -> &std::path::Path {
        belay_base::path::host_path(self.workdir.as_bytes())
    }

    /// Describes a program that runs as `account`, or as the image's user if `account` is `None`.
    pub fn program(&self, argv: Vec<OsString>, account: Option<&Account>, attachment: Attachment) -> Program {
        let Account { user, name, home } = account.unwrap_or(&self.account);
        let basic =
            [("PATH", SEARCH_PATH), ("LANG", "C.UTF-8"), ("HOME", home), ("USER", name), OTLP_VARIABLE];
        let env = basic.into_iter().chain(self.env.iter().map(|(name, value)| (&**name, &**value)));
        let bytes = |text: &str| text.as_bytes().to_vec().into();
        Program {
            argv: argv.into_iter().map(|word| word.into_vec().into()).collect(),
            env: env.map(|(name, value)| (bytes(name), bytes(value))).collect(),
            home: self.workdir.as_bytes().to_vec().into(),
            workdir: None,
            attachment,
            user: user.clone(),
        }
    }
}

/// The environment variable that points every OpenTelemetry SDK at the supervisor's receiver.
const OTLP_VARIABLE: (&str, &str) = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://belay.internal:4318");
