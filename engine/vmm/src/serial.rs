//! The serial port, on which the guest's kernel reports why it has failed.

use std::collections::VecDeque;
use std::convert::Infallible;

use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use crate::interrupt::Line;
use crate::{Context, Result};

const KEPT_BYTES: usize = 16 << 10;

pub(crate) struct Port(Serial<Line, NoEvents, VecDeque<u8>>);

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedPort(#[serde(with = "Registers")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}

impl Port {
    pub(crate) fn new(line: Line) -> Self {
        Self(Serial::new(line, VecDeque::new()))
    }

    pub(crate) fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub(crate) fn write(&mut self, register: u8, value: u8) {
        // This fails only in loopback mode, when the input buffer is full.
        let _ = self.0.write(register, value);
        if self.0.writer().len() > KEPT_BYTES {
            self.0.writer_mut().pop_front();
        }
    }

    /// Adds a line from the monitor to the guest's output.
    pub(crate) fn remark(&mut self, text: &str) {
        self.0.writer_mut().extend(format!("\n{text}\n").bytes());
    }

    pub(crate) fn printed(&mut self) -> String {
        String::from_utf8_lossy(self.0.writer_mut().make_contiguous()).into_owned()
    }

    pub(crate) fn save(&self) -> SavedPort {
        SavedPort(self.0.state())
    }

    /// Restores the port's registers. A port that was saved while sending raises its interrupt again.
    pub(crate) fn restore(&mut self, saved: &SavedPort) -> Result<()> {
        let line = self.0.interrupt_evt().clone();
        self.0 =
            Serial::from_state(&saved.0, line, NoEvents, VecDeque::new()).doing("restore the serial port")?;
        Ok(())
    }
}
