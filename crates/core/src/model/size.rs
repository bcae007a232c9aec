//! Task sizes, and how they are written in the config and in labels.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The disk space that a Fargate task gets without asking.
pub const INCLUDED_DISK_GIB: u32 = 20;
pub const MAX_DISK_GIB: u32 = 200;

/// A size label is stored with its runner as the workflow spelt it, so it has to be short.
const MAX_SIZE_LABEL_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Size {
    /// The CPU is in ECS's units, of which 1,024 make a vCPU.
    pub cpu: u32,
    pub memory_mib: u32,
    pub disk_gib: u32,
}

impl Size {
    pub fn fits(self, limit: Self) -> bool {
        self.cpu <= limit.cpu && self.memory_mib <= limit.memory_mib && self.disk_gib <= limit.disk_gib
    }

    pub fn vcpus(self) -> f64 {
        f64::from(self.cpu) / 1024.0
    }

    pub fn memory_gib(self) -> f64 {
        f64::from(self.memory_mib) / 1024.0
    }

    /// Returns this size raised to what a label such as `cpu-4`, `memory-16gb` or `disk-100gb` asks for, or `None` if
    /// the label is not a size label.
    pub fn raised_by(self, label: &str) -> Option<Self> {
        if label.len() > MAX_SIZE_LABEL_BYTES || !label.bytes().all(|byte| byte.is_ascii_graphic()) {
            return None;
        }
        let label = label.to_ascii_lowercase();
        let (resource, amount) = label.split_once('-')?;
        Some(match resource {
            "cpu" => Self { cpu: self.cpu.max(parse_cpu(amount)?), ..self },
            "memory" => Self { memory_mib: self.memory_mib.max(parse_mib(amount, 1024)?), ..self },
            "disk" => Self { disk_gib: self.disk_gib.max(parse_mib(amount, 1024)?.div_ceil(1024)), ..self },
            _ => return None,
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} vCPU, {} GB", self.vcpus(), self.memory_gib())?;
        if self.disk_gib > INCLUDED_DISK_GIB {
            write!(f, ", {} GB disk", self.disk_gib)?;
        }
        Ok(())
    }
}

fn amount_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (amount, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((amount.parse().ok().filter(|amount| *amount > 0.0)?, unit.trim().to_ascii_lowercase()))
}

/// Parses vCPUs (`0.5`, `2 vCPU`) or CPU units (`2048`), and returns CPU units. A bare number of 256 or more is taken
/// as units, since no count of vCPUs is that high.
pub fn parse_cpu(text: &str) -> Option<u32> {
    let (amount, unit) = amount_and_unit(text)?;
    let scale = match unit.as_str() {
        "" if amount >= 256.0 => 1.0,
        "" | "vcpu" | "vcpus" | "cpu" | "cpus" => 1024.0,
        _ => return None,
    };
    Some((amount * scale).ceil() as u32)
}

/// Parses an amount such as `4GB`, `4 GiB` or `512m`, and returns MiB. A bare number is in units of `bare_mib` MiB.
/// As in ECS, a GB is 1,024 MiB.
pub fn parse_mib(text: &str, bare_mib: u32) -> Option<u32> {
    let (amount, unit) = amount_and_unit(text)?;
    let scale = match unit.as_str() {
        "" => bare_mib,
        "m" | "mb" | "mi" | "mib" => 1,
        "g" | "gb" | "gi" | "gib" => 1024,
        _ => return None,
    };
    Some((amount * f64::from(scale)).ceil() as u32)
}
