//! The processor features (CPUID) that a guest sees. A guest keeps using them, so they are part of a saved state.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Result};

const EXTENDED: u32 = 0x8000_0000;
const KVM_FEATURES: u32 = 0x4000_0001;
/// The paravirtual features to offer: kvmclock, its stable flag, and I/O without delays. The other features would make
/// KVM keep state in guest memory.
const KEPT_KVM_FEATURES: u32 = 1 << 3 | 1 << 24 | 1 << 1;
/// The CPUID words that hold feature bits: leaf, subleaf, and indexes into eax, ebx, ecx and edx.
const FEATURE_WORDS: [(u32, u32, &[usize]); 6] = [
    (1, 0, &[2, 3]),
    (7, 0, &[1, 2, 3]),
    (7, 1, &[0]),
    (0xd, 0, &[0]),
    (0xd, 1, &[0]),
    (EXTENDED + 1, 0, &[2, 3]),
];

/// The feature bits of AMX, by leaf, subleaf and register. Linux 5.17 to 6.3 offers only half of AMX's state, and a
/// guest that is offered that half crashes at boot.
const AMX: [(u32, u32, usize, u32); 3] =
    [(0xd, 0, 0, 1 << 17 | 1 << 18), (7, 0, 3, 1 << 22 | 1 << 24 | 1 << 25), (7, 1, 0, 1 << 21)];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Features(Vec<Leaf>);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Leaf {
    function: u32,
    index: u32,
    flags: u32,
    registers: [u32; 4],
}

/// The feature bits that this host can give a guest.
pub fn processor_features() -> Result<Vec<u32>> {
    let offered = Features::offered(&Kvm::new().doing("open /dev/kvm")?)?;
    let of_leaf = |(function, index, words): (u32, u32, &'static [usize])| {
        let registers = offered.registers(function, index);
        words.iter().map(move |&word| registers[word])
    };
    Ok(FEATURE_WORDS.into_iter().flat_map(of_leaf).collect())
}

impl Features {
    pub(crate) fn without_amx(mut self) -> Self {
        for (function, index, word, bits) in AMX {
            let leaves = self.0.iter_mut().filter(|leaf| (leaf.function, leaf.index) == (function, index));
            leaves.for_each(|leaf| leaf.registers[word] &= !bits);
        }
        self
    }

    /// Returns all of this host's features, except those that cannot be saved or are of no use in a sandbox.
    pub(crate) fn offered(kvm: &Kvm) -> Result<Self> {
        let supported =
            kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("ask for the processor's features")?;
        let leaf = |&kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, .. }| {
            let registers = match (function, index) {
                // Set the TSC deadline timer and hypervisor bits. Hide nested virtualisation, performance counters,
                // MONITOR and hyper-threading.
                (1, _) => [
                    eax,
                    ebx & 0xffff | 1 << 16,
                    ecx & !(1 << 5 | 1 << 15 | 1 << 3) | 1 << 24 | 1 << 31,
                    edx & !(1 << 28),
                ],
                // Each processor is a package of its own, and shares no cache.
                (4 | 0x8000_001d, _) => [eax & 0x3fff, ebx, ecx, edx],
                (0xb | 0x1f, _) => [0, 0, index, 0],
                (0x8000_0008, _) => [eax, ebx, 0, edx],
                // Hide five-level paging and shadow stacks.
                (7, 0) => [eax, ebx, ecx & !(1 << 16 | 1 << 7), edx & !(1 << 20)],
                // Hide performance counters, and the invariant TSC so that the guest uses the restored kvmclock.
                (0xa | 0x8000_0007 | 0x8000_001e | 0x8000_0022, _) => [0; 4],
                // Hide nested virtualisation, topology extensions and performance counters.
                (0x8000_0001, _) => [eax, ebx, ecx & !(1 << 2 | 1 << 22 | 1 << 23), edx],
                (KVM_FEATURES, _) => [eax & KEPT_KVM_FEATURES, 0, 0, 0],
                _ => [eax, ebx, ecx, edx],
            };
            Leaf { function, index, flags, registers }
        };
        Ok(Self(supported.as_slice().iter().map(leaf).collect()))
    }

    pub(crate) fn of_processor(&self, id: u8) -> Result<CpuId> {
        let entry = |&Leaf { function, index, flags, registers: [eax, ebx, ecx, edx] }| {
            let ebx = if function == 1 { ebx | u32::from(id) << 24 } else { ebx };
            let edx = if matches!(function, 0xb | 0x1f) { id.into() } else { edx };
            kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, ..Default::default() }
        };
        CpuId::from_entries(&self.0.iter().map(entry).collect::<Vec<_>>())
            .doing("list the processor's features")
    }

    pub(crate) fn check_within(&self, host: &Self) -> Result<()> {
        if self.registers(0, 0)[1..] != host.registers(0, 0)[1..] {
            return Err(Error::Incompatible("it ran on a processor of another maker".to_owned()));
        }
        let mut missing = Vec::new();
        for (function, index, words) in FEATURE_WORDS {
            for &word in words {
                let lacking = self.registers(function, index)[word] & !host.registers(function, index)[word];
                let name = ["eax", "ebx", "ecx", "edx"][word];
                missing.extend((lacking != 0).then(|| format!("{function:#x}.{index} {name} {lacking:#x}")));
            }
        }
        match missing.is_empty() {
            true => Ok(()),
            false => Err(Error::Incompatible(format!(
                "this processor lacks features that it uses (CPUID {})",
                missing.join(", ")
            ))),
        }
    }

    fn registers(&self, function: u32, index: u32) -> [u32; 4] {
        self.0
            .iter()
            .find(|leaf| (leaf.function, leaf.index) == (function, index))
            .map_or([0; 4], |leaf| leaf.registers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn features(maker: u32, ebx: u32) -> Features {
        let leaf = |function, ebx| Leaf { function, index: 0, flags: 0, registers: [0, ebx, 0, 0] };
        Features(vec![leaf(0, maker), leaf(7, ebx)])
    }

    #[test]
    fn amx_is_hidden_and_nothing_else() {
        let leaves = [(0xd, 0), (7, 0), (7, 1), (0xd, 1)];
        let all = leaves.map(|(function, index)| Leaf { function, index, flags: 0, registers: [!0; 4] });
        let offered = Features(all.into()).without_amx();
        let hidden = leaves.map(|(function, index)| offered.registers(function, index).map(|word| !word));
        assert_eq!(hidden, [[0x6_0000, 0, 0, 0], [0, 0, 0, 0x340_0000], [0x20_0000, 0, 0, 0], [0; 4]]);
    }

    #[test]
    fn a_host_must_have_every_feature_of_a_saved_state_and_may_have_more() {
        let problem = |host| features(1, 0b110).check_within(&host).err().map(|error| error.to_string());
        assert_eq!(problem(features(1, 0b111)), None);
        assert!(problem(features(1, 0b011)).unwrap().ends_with("(CPUID 0x7.0 ebx 0x4)"));
        assert!(problem(features(2, 0b110)).unwrap().contains("another maker"));
    }
}
