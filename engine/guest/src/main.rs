//! The init and agent of a belay machine.
//!
//! [`boot`] mounts the disk. The main thread then reads the channel and hands each request to the
//! [`freezer`] or to a [`session`]. It never touches the disk, so it answers whatever programs have done.

mod boot;
mod children;
mod freezer;
mod kernel;
mod link;
mod processes;
mod program;
mod session;
mod unpack;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use belay_wire::{PROTOCOL, ToGuest, ToHost, frame};

use crate::children::Children;
use crate::freezer::Freezer;
use crate::link::Link;
use crate::session::Sessions;

fn main() -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("belay-guest only runs as the init of a belay machine"));
    }
    let system = boot::start()?;
    let link = Link::new(system.channel.try_clone()?);
    let children = Children::start(system.cgroup_members);
    let freezer = Freezer::start(system.root, system.cgroup_freeze, system.proc, link.clone());
    let sessions = Arc::new(Sessions::new(link.clone(), children));
    let mut requests = frame::Reader::new(system.channel);
    link.send(&ToHost::Booted);

    loop {
        let Some(request) = requests.read()? else {
            // The port reads as empty while the host's end is closed.
            std::thread::sleep(Duration::from_millis(5));
            continue;
        };
        match request {
            ToGuest::Resume { marker, now, seed, hostname } => {
                sessions.detach_all();
                report("set the clock", kernel::set_clock(now));
                report("reseed", kernel::reseed(&system.random, &seed));
                report(
                    "set the hostname",
                    rustix::system::sethostname(hostname.as_bytes()).map_err(Into::into),
                );
                freezer.thaw();
                link.send(&ToHost::Resumed { marker, protocol: PROTOCOL });
            }
            ToGuest::Freeze { marker } => freezer.freeze(marker),
            ToGuest::Thaw { now } => {
                report("set the clock", kernel::catch_up_clock(now));
                freezer.thaw();
            }
            ToGuest::Open { stream, task } => sessions.open(stream, task),
            ToGuest::Input { stream, input } => sessions.input(stream, input),
        }
    }
}

/// Init must not exit, so failures go to the console, which the host keeps.
fn report(action: &str, result: io::Result<()>) {
    if let Err(error) = result {
        eprintln!("belay-guest: could not {action}: {error}");
    }
}
