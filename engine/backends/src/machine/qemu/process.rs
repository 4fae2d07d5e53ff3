//! One QEMU process. Everything that it uses is passed as a file descriptor, so it leaves no file behind.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use belay_image::boot::BootFiles;
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process, set_parent_process_death_signal,
    waitid,
};

use super::confine::Confinement;
use super::nbd;
use super::qmp::Qmp;
use crate::machine::disk::Disk;
use crate::machine::driver::Accelerator;
use crate::machine::state::Hardware;

const CONSOLE_BYTES: usize = 16 << 10;
/// The CPU model under emulation. Five-level paging and byte-wise string moves are off because they are slow to
/// emulate, and SVM is off because nested guests are not needed.
const EMULATED_CPU: &str = "max,la57=off,erms=off,fsrm=off,svm=off";

pub(super) struct Start<'a> {
    pub program: &'a Path,
    pub confinement: Option<&'a Arc<Confinement>>,
    pub hardware: Hardware,
    pub accelerator: Accelerator,
    pub memory: &'a File,
    /// The files to boot from. With `None`, QEMU waits for saved device state instead.
    pub boot: Option<&'a BootFiles>,
}

pub(super) struct Process {
    pub qmp: Qmp,
    killed: Killed,
}

/// A QEMU that has been started, and has not been spoken to yet.
pub(super) struct Starting {
    pub accelerator: Accelerator,
    pub console: Console,
    control: UnixStream,
    channel: UnixStream,
    child: Killed,
}

/// Ends QEMU when dropped, and waits until it can write to neither memory nor disk.
struct Killed {
    child: Option<Child>,
    /// belay's end of the socket over which QEMU reads and writes the disk.
    block: UnixStream,
    disk_server: Option<JoinHandle<io::Result<()>>>,
}

impl Drop for Killed {
    fn drop(&mut self) {
        // Each of these fails only if QEMU has ended already.
        let _ = self.child.take().map(|mut child| child.kill().and_then(|()| child.wait()));
        let _ = self.block.shutdown(Shutdown::Both);
        let _ = self.disk_server.take().map(JoinHandle::join);
    }
}

impl Process {
    /// Ends QEMU, and waits only until it has stopped. That is much quicker than giving back a machine's mappings.
    pub(super) fn end_quickly(mut self) {
        let Some(mut child) = self.killed.child.take() else { return };
        // Each of these fails only if QEMU has ended already.
        let pid = Pid::from_child(&child);
        let _ = kill_process(pid, Signal::STOP);
        let _ =
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let _ = child.kill();
        std::thread::spawn(move || child.wait());
    }
}

impl Starting {
    pub(super) fn new(start: &Start, disk: &Arc<Disk>) -> io::Result<Self> {
        let (control, block, channel) = (UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?);
        let ((printed, output), served) = (io::pipe()?, block.0.try_clone()?);
        let mut command = command(start, [&control.1, &block.1, &channel.1]);
        let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn()?;
        drop((command, control.1, block.1, channel.1));
        let (console, disk) = (Console::default(), Arc::clone(disk));
        console.follow(printed);
        let disk_server = Some(std::thread::spawn(move || nbd::serve(&served, &disk)));
        let child = Killed { child: Some(child), block: block.0, disk_server };
        Ok(Self { accelerator: start.accelerator, console, control: control.0, channel: channel.0, child })
    }

    /// Waits for QEMU to answer. Returns the process and the host's end of the channel.
    pub(super) fn greet(self) -> io::Result<(Process, UnixStream)> {
        Ok((Process { qmp: Qmp::connect(self.control)?, killed: self.child }, self.channel))
    }
}

fn command(start: &Start, [control, block, channel]: [&UnixStream; 3]) -> Command {
    let mut inherited = Vec::new();
    let mut pass = |descriptor: BorrowedFd| {
        inherited.push(descriptor.as_raw_fd());
        descriptor.as_raw_fd()
    };
    let Hardware { memory_bytes, cpus, .. } = start.hardware;
    let (accelerator, cpu) = match start.accelerator {
        Accelerator::Kvm | Accelerator::Own => ("kvm", "host"),
        // Use one thread. With a thread for each CPU, the guest kernel panics while it patches its own code.
        Accelerator::Emulation => ("tcg,thread=single", EMULATED_CPU),
    };
    let mut command = Command::new(start.program);
    command
        .env_clear()
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
        .args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"])
        // The default firmware of QEMU 8 and later needs an option ROM to start a kernel.
        .args(["-bios", "qboot.rom"])
        .args(["-machine", "microvm,acpi=on,x-option-roms=off,memory-backend=ram", "-accel", accelerator, "-cpu", cpu])
        .args(["-smp", &cpus.to_string(), "-m", &format!("{}M", memory_bytes >> 20), "-object"])
        .arg(format!("memory-backend-file,id=ram,share=on,size={memory_bytes},mem-path=/proc/self/fd/{}", pass(start.memory.as_fd())))
        .args(["-chardev", &format!("socket,id=control,fd={}", pass(control.as_fd())), "-mon", "chardev=control,mode=control"])
        .args(["-global", "virtio-mmio.force-legacy=false"])
        .args(["-blockdev", &format!("driver=nbd,node-name=disk,server.type=fd,server.str={}", pass(block.as_fd()))])
        .args(["-device", "virtio-blk-device,drive=disk,write-cache=off,num-queues=1,logical_block_size=4096,physical_block_size=4096"])
        .args(["-chardev", &format!("socket,id=channel,fd={}", pass(channel.as_fd()))])
        .args(["-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=channel,name=belay"]);
    match start.boot {
        Some(files) => {
            let clock =
                if start.accelerator == Accelerator::Emulation { emulated_clock() } else { String::new() };
            command
                .args(["-kernel", &format!("/proc/self/fd/{}", pass(files.kernel.as_fd()))])
                .args(["-initrd", &format!("/proc/self/fd/{}", pass(files.initramfs.as_fd()))])
                .args(["-append", &format!("{}{clock}", files.command_line)])
        }
        None => command.args(["-incoming", "defer", "-S"]),
    };
    let (parent, confinement) = (getpid(), start.confinement.cloned());
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        for &descriptor in &inherited {
            // SAFETY: the caller keeps these descriptors open until the command is spawned.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(descriptor) }, FdFlags::empty())?;
        }
        confinement.as_deref().map_or(Ok(()), Confinement::enter)
    };
    // SAFETY: `prepare` makes raw system calls only, which is safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
    command
}

/// Measures the frequency of the host's time stamp counter, and returns kernel arguments that state it. An emulated
/// guest uses that counter, and can hang if it tries to calibrate the counter itself.
fn emulated_clock() -> String {
    // SAFETY: every x86-64 processor has the RDTSC instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Take several samples, and keep the one that was interrupted least between its two readings.
    let sample = || {
        let tries = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
        tries
            .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
            .map_or((0, Instant::now()), |(ticks, time, _)| (ticks, time))
    };
    let first = sample();
    std::thread::sleep(Duration::from_millis(50));
    let second = sample();
    let kilohertz = u128::from(second.0.wrapping_sub(first.0)) * 1_000_000 / (second.1 - first.1).as_nanos();
    format!(" tsc_early_khz={kilohertz} tsc=reliable no_timer_check")
}

/// The most recent output of QEMU and the guest's kernel.
#[derive(Clone, Default)]
pub(super) struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    fn follow(&self, mut source: io::PipeReader) {
        let kept = Arc::clone(&self.0);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                let mut kept = kept.lock();
                kept.extend(&buffer[..length]);
                let excess = kept.len().saturating_sub(CONSOLE_BYTES);
                kept.drain(..excess);
            }
        });
    }

    /// Returns the output, after a short wait so that a QEMU that is exiting can print the cause of its failure.
    pub(super) fn settled(&self) -> String {
        let deadline = Instant::now() + Duration::from_millis(200);
        while Arc::strong_count(&self.0) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        String::from_utf8_lossy(self.0.lock().make_contiguous()).into_owned()
    }
}
