//! The ACPI tables, which are the only way for the guest's kernel to discover its processors and devices.

use acpi_tables::Aml;
use acpi_tables::aml::{Device, EISAName, IO, Interrupt, Memory32Fixed, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use crate::layout::{ACPI, CHANNEL, DISK, IO_APIC, LOCAL_APIC, SERIAL, Slot};

const MAKER: [u8; 6] = *b"BELAY ";
const MODEL: [u8; 8] = *b"MICROVM ";
const HEADER_BYTES: u32 = 36;
const ALIGNMENT: usize = 64;

/// Builds the tables, to be placed at the address [`ACPI`]. The root pointer (RSDP) comes first.
pub(crate) fn tables(processors: u8) -> Vec<u8> {
    let mut bytes = vec![0; ALIGNMENT];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        let address = ACPI + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let mut interrupts = MADT::new(MAKER, MODEL, 1, LocalInterruptController::Address(LOCAL_APIC));
    interrupts.add_structure(IoApic::new(0, IO_APIC, 0));
    (0..processors)
        .for_each(|id| interrupts.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled)));
    let fixed = FADTBuilder::new(MAKER, MODEL, 1).dsdt_64(place(&devices())).flag(Flags::HwReducedAcpi);
    let mut list = XSDT::new(MAKER, MODEL, 1);
    list.add_entry(place(&fixed.finalize()));
    list.add_entry(place(&interrupts));
    let (pointer, mut root) = (Rsdp::new(MAKER, place(&list)), Vec::new());
    pointer.to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn devices() -> Sdt {
    let mut code = Vec::new();
    let mut add = |path: &str, kind: &dyn Aml, slot: Slot, registers: &dyn Aml| {
        let interrupt = Interrupt::new(true, true, false, false, slot.line);
        let names = [
            Name::new("_HID".into(), kind),
            Name::new("_UID".into(), &slot.line),
            Name::new("_CRS".into(), &ResourceTemplate::new(vec![registers, &interrupt])),
        ];
        Device::new(path.into(), names.iter().map(|name| name as &dyn Aml).collect()).to_aml_bytes(&mut code);
    };
    let port = SERIAL.base as u16;
    add("_SB_.COM1", &EISAName::new("PNP0501"), SERIAL, &IO::new(port, port, 1, SERIAL.length as u8));
    for (path, slot) in [("_SB_.DISK", DISK), ("_SB_.CHAN", CHANNEL)] {
        add(path, &"LNRO0005", slot, &Memory32Fixed::new(true, slot.base, slot.length));
    }
    let mut table = Sdt::new(*b"DSDT", HEADER_BYTES, 6, MAKER, MODEL, 1);
    table.append_slice(&code);
    table
}
