//! The `remote`, `push` and `pull` commands.

use std::cell::RefCell;

use belay_base::error::{Error, ErrorKind, Result};
use belay_environment as environment;
use belay_remote::remote::{self, Address, PushOptions, Remotes, Transferred};
use belay_view::Row;
use belay_view::words::{age, count, first_few, size};
use jiff::Timestamp;
use serde_json::json;

use super::Session;
use super::archive::may_have_memory;
use super::args::{Consent, Pull, Push, RemoteCommand};

impl Session {
    pub(super) fn remotes(&self) -> Remotes<'_> {
        Remotes { engine: &self.engine, variables: environment::aws_variables() }
    }
}

pub(super) fn run(session: &Session, command: RemoteCommand) -> Result<()> {
    let (console, remotes) = (&session.console, session.remotes());
    let describe = |(name, address): (&String, &Address)| json!({"name": name, "url": address.url, "endpoint": address.endpoint});
    match command {
        RemoteCommand::Add { remote, url } => {
            let is_key_new = remotes.add(
                &remote,
                &url,
                environment::remote_key().map(|text| text.parse()).transpose()?,
            )?;
            let (name, address, _) = remotes.find(Some(&remote))?;
            console
                .result(&describe((&name, &address)), || console.say(format!("{name} is {}", address.url)));
            if is_key_new {
                console.warn(&format!("it has a new key, without which nothing there can be read; keep what `belay remote key {name}` prints"));
            }
        }
        RemoteCommand::Ls => {
            let all = remotes.list()?;
            let row = |(name, own): (&String, &Address)| {
                [name, &own.url, own.endpoint.as_ref().unwrap_or(&String::new())].map(Row::plain)
            };
            console.result(&Vec::from_iter(all.iter().map(describe)), || match all.is_empty() {
                true => {
                    console.say("no remotes yet; add one with `belay remote add NAME s3://BUCKET/PREFIX`")
                }
                false => console.table(["NAME", "URL", ""], all.iter().map(row)),
            });
        }
        RemoteCommand::Show { remote } => {
            let all = remotes.open(remote.as_deref())?.sandboxes()?;
            let row = |own: &remote::Listed| {
                let pushed = format!("{} ago", age(own.pushed_at, Timestamp::now()));
                [own.name.clone(), own.kind.clone(), own.checkpoints.to_string(), pushed].map(Row::plain)
            };
            console.result(&all, || match all.is_empty() {
                true => console.say("it holds no sandbox; `belay push` sends one"),
                false => console.table(["NAME", "KIND", "CHECKPOINTS", "PUSHED"], all.iter().map(row)),
            });
        }
        RemoteCommand::Key { remote } => {
            let (name, _, key) = remotes.find(remote.as_deref())?;
            console.result(&json!({"remote": name, "key": key.reveal()}), || console.say(key.reveal()));
        }
        RemoteCommand::Rm { remote } => {
            remotes.remove(&remote)?;
            console.result(&json!({"name": remote, "removed": true}), || {
                console.say(format!(
                    "{remote} is forgotten; what it holds stays there, and its key in this store"
                ))
            });
        }
        RemoteCommand::Erase { remote, names, consent } => erase(session, &remote, &names, consent)?,
    }
    Ok(())
}

fn erase(session: &Session, remote: &str, patterns: &[String], consent: Consent) -> Result<()> {
    let (console, remote) = (&session.console, session.remotes().open(Some(remote))?);
    let (starts, mut names): (Vec<_>, Vec<_>) =
        patterns.iter().cloned().partition(|name| name.ends_with('*'));
    if !starts.is_empty() {
        // Backwards, so that a trial goes before the machine whose packs it borrows.
        let all = remote.sandboxes()?.into_iter().rev().map(|own| own.name);
        names.extend(
            all.filter(|name| starts.iter().any(|start| name.starts_with(start.trim_end_matches('*')))),
        );
    }
    if !names.is_empty() {
        let what = format!("{} from {}", first_few(&names, 10), remote.name);
        console.confirm(consent, &format!("erase {what}"), || {
            vec![Row::plain(format!("Erase {what}? This cannot be undone."))]
        })?;
    }
    let mut erased = Vec::new();
    for name in names {
        erased.extend(remote::erase(&remote, &name)?.then_some(name));
    }
    if erased.is_empty() {
        return Err(Error::new(
            ErrorKind::UnknownSandbox,
            format!("{} has no sandbox named {}", remote.name, patterns.join(" or ")),
        )
        .with_hint(format!("`belay remote show {}` lists them", remote.name)));
    }
    console.result(&json!({"remote": remote.name, "erased": erased}), || {
        console.say(format!("erased {}", first_few(&erased, 10)))
    });
    Ok(())
}

/// Prints what a push or a pull has done. While following, that is one line of JSON each time.
fn report(session: &Session, done: &Transferred, (verb, is_following): (&str, bool)) {
    let (console, Transferred { sandbox, remote, head, .. }) = (&session.console, done);
    let (history, bytes) = (count(done.checkpoints, "checkpoint"), size(done.bytes));
    match done.changed || done.bytes > 0 && verb == "sent to" {
        _ if console.is_json() && is_following => console.write(format!("{}\n", json!(done)).as_bytes()),
        true => console.result(done, || {
            console.say(format!("{sandbox} is at {head}, with {history}; {bytes} {verb} {remote}"))
        }),
        false => {
            console.result(done, || console.say(format!("{sandbox} is up to date with {remote}, at {head}")))
        }
    }
    console.flush();
}

pub(super) fn push(session: &Session, args: &Push) -> Result<()> {
    let (sandbox, name) =
        (session.open(&args.sandbox.name)?, args.name_there.as_deref().map(str::parse).transpose()?);
    let (remote, told) = (session.remotes().open(args.remote.as_deref())?, RefCell::new(None));
    // A credential may enter the machine while it is followed.
    let options = || {
        let (with_memory, why_not) = may_have_memory(&sandbox, args.no_memory, args.keep_memory)?;
        why_not
            .iter()
            .filter(|_| told.replace(why_not.clone()) != why_not)
            .for_each(|text| session.console.warn(text));
        Ok(PushOptions { name: name.clone(), with_memory, ..PushOptions::default() })
    };
    let tell = |done: &Transferred| report(session, done, ("sent to", args.follow));
    tell(&remote::push(&sandbox, &remote, &PushOptions { resends: args.resend, ..options()? })?);
    if !args.follow {
        return Ok(());
    }
    // A folder's edits between steps are changes too. Watching would start a machine or a container, which watches its own.
    let _watching = (!sandbox.capabilities().has_supervisor)
        .then(|| belay_engine::watching::watch_meanwhile(&sandbox))
        .transpose()?;
    remote::follow_pushes(&sandbox, &remote, &options, &tell)
}

pub(super) fn pull(session: &Session, args: &Pull) -> Result<()> {
    let known =
        session.engine.sandbox(&args.sandbox).ok().and_then(|own| own.mirror).filter(|_| args.name.is_none());
    let remote = session.remotes().open(args.remote.as_deref().or(known.as_ref().map(|own| &*own.remote)))?;
    let name = known.as_ref().map_or(&args.sandbox, |own| &own.name);
    let (mirror, done) = remote::pull(&remote, name, &args.name.as_ref().unwrap_or(&args.sandbox).parse()?)?;
    let tell = |done: &Transferred| report(session, done, ("fetched from", args.follow));
    tell(&done);
    if known.is_none() && !session.console.is_json() {
        session.console.aside(format!(
            "it is a mirror: `belay` shows it, and `belay fork {} NEW` makes a copy to work in",
            mirror.name
        ));
    }
    if args.follow { remote::follow_pulls(&mirror, &remote, name, &tell) } else { Ok(()) }
}
