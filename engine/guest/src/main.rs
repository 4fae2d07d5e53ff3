//! The guest agent, which is also the init process of a belay machine or [`container`].
//!
//! In a machine, [`boot`] mounts the disk. The main thread then reads the channel and hands each message to the [`freezer`], a
//! [`session`], the [`mounts`] or the [`network`]. The main thread never touches the disk or a mount, so it keeps
//! responding no matter what programs have done to them.
//!
//! Programs run the same executable under the name `belay`. It is then the [`client`], and sends [`requests`] to the
//! host.

mod agents;
mod boot;
mod children;
mod client;
mod container;
mod freezer;
mod kernel;
mod link;
mod logins;
mod modules;
mod mounts;
mod network;
mod processes;
mod program;
mod replace;
mod requests;
mod session;
mod sessions;
mod step_mark;
mod trial;
mod unpack;

use std::io;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belay_wire::trial::{RUN_AGENT, RUN_VERIFIER};
use belay_wire::{PROTOCOL, ToGuest, ToHost, frame};

use crate::children::Children;
use crate::freezer::Freezer;
use crate::link::Link;
use crate::mounts::Mounts;
use crate::network::Network;
use crate::requests::Requests;
use crate::sessions::Sessions;

fn main() -> io::Result<ExitCode> {
    if let [name, lock, mask] = &Vec::from_iter(std::env::args_os())[..]
        && name == belay_wire::container::INIT
    {
        return container::run(lock.as_ref(), mask.as_ref());
    }
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    match &arguments[..] {
        // Check the name too, since a container's first process also has pid 1.
        _ if std::process::id() == 1 && std::env::args_os().next().is_some_and(|own| own == "/init") => {
            serve()
        }
        [quiet, _, module] if quiet == "-q" => modules::load(module),
        [first, ..] if first == RUN_AGENT => return Ok(trial::run_agent()),
        [first, ..] if first == RUN_VERIFIER => return trial::run_verifier(),
        _ => return Ok(client::run(arguments)),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn serve() -> io::Result<()> {
    let system = boot::start()?;
    let link = Link::new(system.channel.try_clone()?);
    let network = Network::start(link.clone())?;
    boot::enter_disk()?;
    report("offer the SSH agent", Arc::clone(&network).offer_ssh_agent());
    let children = Children::start(Some(system.cgroup_members));
    let mounts = Mounts::new(link.clone());
    let requests = Requests::start(
        link.clone(),
        system.proc.try_clone()?,
        Arc::default(),
        Arc::new(Arc::clone(&mounts)),
    )?;
    let freezer =
        Freezer::start(system.root, system.cgroup_freeze, system.proc, link.clone(), Arc::clone(&mounts));
    let sessions = Arc::new(Sessions::new(link.clone(), children, Arc::new(Arc::clone(&mounts))));
    let mut messages = frame::Reader::new(system.channel);
    let mut room = vec![0; belay_wire::fuse::MAX_REQUEST];
    link.send(&ToHost::Booted);

    loop {
        let Some(message) = messages.read()? else {
            // The port reads as empty while the host's end is closed.
            std::thread::sleep(Duration::from_millis(5));
            continue;
        };
        match message {
            ToGuest::Resume { marker, now, seed, hostname, mounts: wanted, restored, logins } => {
                sessions.detach_all();
                report("set the clock", kernel::set_clock(now));
                report("reseed", kernel::reseed(&system.random, &seed));
                report(
                    "set the hostname",
                    rustix::system::sethostname(hostname.as_bytes()).map_err(Into::into),
                );
                // The host drops every message before `Resumed`, so send it before starting anything that sends more.
                requests
                    .complete_all(&restored, || link.send(&ToHost::Resumed { marker, protocol: PROTOCOL }));
                network.reset(marker);
                mounts.resume(wanted);
                freezer.thaw(Some(logins));
            }
            ToGuest::Freeze { marker, logins } => freezer.freeze(marker, logins),
            ToGuest::Thaw { now } => {
                report("set the clock", kernel::catch_up_clock(now));
                freezer.thaw(None);
            }
            ToGuest::Open { stream, task } => sessions.open(stream, task),
            ToGuest::Input { stream, input } => sessions.input(stream, input),
            ToGuest::Fuse { mount, reply } => mounts.reply(mount, &reply),
            ToGuest::Stale { mount, notifications } => {
                mounts.notify(mount, notifications.into_iter().map(|bytes| bytes.into_vec()));
            }
            ToGuest::FuseData { mount, length } => {
                messages
                    .read_data(length as usize, &mut room)
                    .into_iter()
                    .for_each(|reply| mounts.reply(mount, reply));
            }
            ToGuest::Changed { mount, changes } => mounts.follow(mount, changes),
            ToGuest::GitSettings(text) => {
                report("name git's user", std::fs::write(belay_wire::inside::GIT_SETTINGS, text))
            }
            ToGuest::Accept { connection, port } => network.accept(connection, port),
            ToGuest::Tcp { connection, segment } => network.receive(connection, segment),
            ToGuest::Answer { id, answer } => requests.answer(id, answer),
        }
    }
}

/// Prints a failure to the console, which the host records. Init must not exit on an error.
fn report(action: &str, result: io::Result<()>) {
    if let Err(error) = result {
        eprintln!("belay-guest: could not {action}: {error}");
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
