//! Checks that KVM can really run Linux, and not only that `/dev/kvm` opens.
//!
//! Some hosts offer a `/dev/kvm` that interprets a guest's kernel mode in software (the PVM backend). Linux is very
//! slow there, and stops at its first `cmpxchg16b`. So the probe runs that instruction and a timed loop in ring 0 of a
//! 64-bit guest.

use std::time::{Duration, Instant};

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_regs, kvm_segment, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use memmap2::MmapMut;

const MEMORY: usize = 64 << 10;
const PAGE_TABLES: [usize; 3] = [0x1000, 0x2000, 0x3000];
const CODE: usize = 0x4000;
const OPERAND: u64 = 0x5000;
const TURNS: u64 = 100_000;
/// Hardware needs well under a millisecond for the loop, and an interpreter about 150 ms.
const TOO_SLOW: Duration = Duration::from_millis(50);

#[rustfmt::skip]
const PROGRAM: [u8; 11] = [
    0xf0, 0x48, 0x0f, 0xc7, 0x0f, // lock cmpxchg16b [rdi]
    0x48, 0xff, 0xce,             // again: dec rsi
    0x75, 0xfb,                   // jnz again
    0xf4,                         // hlt
];

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("/dev/kvm cannot be opened: {0}")]
    Closed(kvm_ioctls::Error),
    #[error("/dev/kvm opens, but cannot create a machine: {0}")]
    Refused(#[from] kvm_ioctls::Error),
    #[error("no memory for a test machine: {0}")]
    Memory(#[from] std::io::Error),
    #[error("/dev/kvm opens, but cannot run Linux: a test program stopped with {0}")]
    Incomplete(String),
    #[error("/dev/kvm opens, but interprets kernel code: a test loop took {0:.0?}")]
    Slow(Duration),
}

pub fn probe() -> Result<(), Unusable> {
    let kvm = Kvm::new().map_err(Unusable::Closed)?;
    let mut memory = MmapMut::map_anon(MEMORY)?;
    // Three levels of page tables that identity-map the first 2 MiB. Each entry is present and writable, and the last
    // is a large page.
    let entries = [PAGE_TABLES[1] as u64 | 0x3, PAGE_TABLES[2] as u64 | 0x3, 0x83];
    for (table, entry) in PAGE_TABLES.into_iter().zip(entries) {
        memory[table..table + 8].copy_from_slice(&entry.to_le_bytes());
    }
    memory[CODE..CODE + PROGRAM.len()].copy_from_slice(&PROGRAM);

    let vm = kvm.create_vm()?;
    let region = kvm_userspace_memory_region {
        memory_size: MEMORY as u64,
        userspace_addr: memory.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: `memory` is declared before `vm`, so it outlives the machine that maps it.
    unsafe { vm.set_user_memory_region(region) }?;
    let mut vcpu = vm.create_vcpu(0)?;
    vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
    enter_long_mode(&vcpu)?;

    // A busy host can stall one attempt, but an interpreter is slow every time.
    let mut best = Duration::MAX;
    for _ in 0..3 {
        best = best.min(run_once(&mut vcpu)?);
        if best < TOO_SLOW {
            return Ok(());
        }
    }
    Err(Unusable::Slow(best))
}

fn run_once(vcpu: &mut VcpuFd) -> Result<Duration, Unusable> {
    vcpu.set_regs(&kvm_regs {
        rip: CODE as u64,
        rdi: OPERAND,
        rsi: TURNS,
        rflags: 0x2,
        ..Default::default()
    })?;
    let started = Instant::now();
    loop {
        match vcpu.run() {
            Ok(VcpuExit::Hlt) => return Ok(started.elapsed()),
            Ok(exit) => return Err(Unusable::Incomplete(format!("{exit:?}"))),
            Err(error) if std::io::Error::from(error).kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }
}

fn enter_long_mode(vcpu: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
    const PROTECTED_AND_PAGED: u64 = 1 | 1 << 31;
    const PHYSICAL_ADDRESS_EXTENSION: u64 = 1 << 5;
    const LONG_MODE_ENABLED_AND_ACTIVE: u64 = 1 << 8 | 1 << 10;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x10, type_: 0x3, db: 1, ..flat };
    let mut registers = vcpu.get_sregs()?;
    registers.cs = kvm_segment { selector: 0x8, type_: 0xb, l: 1, ..flat };
    (registers.ds, registers.es, registers.ss) = (data, data, data);
    registers.cr0 = PROTECTED_AND_PAGED;
    registers.cr3 = PAGE_TABLES[0] as u64;
    registers.cr4 = PHYSICAL_ADDRESS_EXTENSION;
    registers.efer = LONG_MODE_ENABLED_AND_ACTIVE;
    vcpu.set_sregs(&registers)
}
