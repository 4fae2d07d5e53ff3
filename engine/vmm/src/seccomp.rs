//! The seccomp filter for threads that read guest-controlled data. They cannot open files, start programs or map
//! executable memory.

use std::collections::BTreeMap;
use std::sync::mpsc::channel;
use std::thread::JoinHandle;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use crate::{Context, Result};

const KVM_RUN: u64 = 0xae80;
const KVM_IRQ_LINE: u64 = 0x4008_ae61;
const ALLOWED: [i64; 20] = [
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_ppoll,
    libc::SYS_read,
    libc::SYS_recvfrom,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_yield,
    libc::SYS_sendto,
    libc::SYS_shutdown,
    libc::SYS_sigaltstack,
    libc::SYS_write,
];

/// Starts a thread that runs `work`, but only after the filter has been applied.
pub(crate) fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (filter, (report, outcome)) = (filter().doing("build the system call filter")?, channel());
    let confined = move || {
        let applied = seccompiler::apply_filter(&filter);
        let is_confined = applied.is_ok();
        if report.send(applied).is_ok() && is_confined {
            work();
        }
    };
    let thread = std::thread::Builder::new().name(name).spawn(confined).doing("start a thread")?;
    outcome.recv().doing("start a thread")?.doing("filter system calls").map(|()| thread)
}

fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let rule = |argument, comparison, value| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?])
    };
    let no_code = || rule(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0).map(|rule| vec![rule]);
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> =
        ALLOWED.into_iter().map(|call| (call, Vec::new())).collect();
    rules.extend([
        (
            libc::SYS_ioctl,
            vec![rule(1, SeccompCmpOp::Eq, KVM_RUN)?, rule(1, SeccompCmpOp::Eq, KVM_IRQ_LINE)?],
        ),
        // Debug builds check a descriptor before they close it.
        (libc::SYS_fcntl, vec![rule(1, SeccompCmpOp::Eq, libc::F_GETFD as u64)?]),
        (libc::SYS_mmap, no_code()?),
        (libc::SYS_mprotect, no_code()?),
    ]);
    // Other calls fail with EPERM instead of killing the thread. The allocator sometimes tries to read settings, and
    // works without them.
    SeccompFilter::new(
        rules,
        SeccompAction::Errno(libc::EPERM as u32),
        SeccompAction::Allow,
        TargetArch::x86_64,
    )?
    .try_into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_thread_has_memory_and_neither_files_sockets_nor_programs() {
        let (report, outcome) = channel();
        let attempts = move || {
            let refusals = [
                std::fs::File::open("/dev/null").err(),
                std::os::unix::net::UnixStream::pair().err(),
                std::process::Command::new("true").status().err(),
            ];
            report.send((vec![1_u8; 64 << 20].len(), refusals.map(|error| error?.raw_os_error()))).unwrap();
        };
        spawn("confined".to_owned(), attempts).unwrap().join().unwrap();
        assert_eq!(outcome.recv().unwrap(), (64 << 20, [Some(libc::EPERM); 3]));
        assert!(std::fs::File::open("/dev/null").is_ok());
    }
}
