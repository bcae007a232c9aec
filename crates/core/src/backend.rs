//! The kinds of compute that a pool's tasks can run on, and the limits of each that the planner has to keep to.
//!
//! The calls that start and stop tasks are behind the engine's `Compute` port.

use std::time::Duration;

use crate::model::size::{MAX_DISK_GIB, Size};
use crate::time::hours;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Fargate,
    /// An ECS capacity provider of the user's own, which is an Auto Scaling group or Managed Instances.
    Instances,
    /// Lambda MicroVMs. Each task is a virtual machine, which goes on after its runner has exited until Muster ends it.
    Microvm,
}

/// The time to leave between two launches.
#[derive(Clone, Copy)]
pub struct LaunchPace {
    pub usual: Duration,
    pub while_throttled: Duration,
}

/// ECS takes 20 RunTask calls a second, and no more in a burst. Some regions take only 5, which shows as throttling
/// that does not let up.
const ECS_PACE: LaunchPace =
    LaunchPace { usual: Duration::from_millis(50), while_throttled: Duration::from_millis(200) };

/// Lambda starts 5 MicroVMs a second, and in some new accounts only one.
const MICROVM_PACE: LaunchPace =
    LaunchPace { usual: Duration::from_millis(200), while_throttled: Duration::from_secs(1) };

/// The baseline sizes of a MicroVM, smallest first. A VM can use up to four times its baseline of CPU and memory.
pub const MICROVM_SIZES: [Size; 5] = [
    Size { cpu: 256, memory_mib: 512, disk_gib: 8 },
    Size { cpu: 512, memory_mib: 1024, disk_gib: 8 },
    Size { cpu: 1024, memory_mib: 2048, disk_gib: 8 },
    Size { cpu: 2048, memory_mib: 4096, disk_gib: 16 },
    Size { cpu: 4096, memory_mib: 8192, disk_gib: 32 },
];

/// Lambda ends every MicroVM this long after its launch, if not sooner.
pub const MAX_MICROVM_LIFETIME: Duration = hours(8);

/// Each row has the CPU units, then the least memory, the most memory and the step between, in MiB.
const FARGATE_SIZES: [(u32, u32, u32, u32); 8] = [
    (256, 512, 512, 512),
    (256, 1024, 2048, 1024),
    (512, 1024, 4096, 1024),
    (1024, 2048, 8192, 1024),
    (2048, 4096, 16384, 1024),
    (4096, 8192, 30720, 1024),
    (8192, 16384, 61440, 4096),
    (16384, 32768, 122880, 8192),
];

impl Backend {
    pub fn launch_pace(self) -> LaunchPace {
        match self {
            Self::Fargate | Self::Instances => ECS_PACE,
            Self::Microvm => MICROVM_PACE,
        }
    }

    /// Returns the smallest size on offer that has at least as much of everything as `wanted`.
    pub fn round_up(self, wanted: Size) -> Option<Size> {
        match self {
            Self::Fargate => fargate_size(wanted),
            Self::Instances => Some(wanted),
            Self::Microvm => MICROVM_SIZES.into_iter().find(|size| wanted.fits(*size)),
        }
    }
}

fn fargate_size(wanted: Size) -> Option<Size> {
    let (cpu, least, _, step) = FARGATE_SIZES
        .into_iter()
        .find(|&(cpu, _, most, _)| cpu >= wanted.cpu && most >= wanted.memory_mib)?;
    let memory_mib = wanted.memory_mib.max(least).next_multiple_of(step);
    (wanted.disk_gib <= MAX_DISK_GIB).then_some(Size { cpu, memory_mib, disk_gib: wanted.disk_gib })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(cpu: u32, memory_mib: u32) -> Option<(u32, u32)> {
        Backend::Fargate
            .round_up(Size { cpu, memory_mib, disk_gib: 20 })
            .map(|size| (size.cpu, size.memory_mib))
    }

    #[test]
    fn sizes_round_up_to_what_fargate_offers() {
        assert_eq!(rounded(256, 0), Some((256, 512)));
        assert_eq!(rounded(256, 1500), Some((256, 2048)));
        assert_eq!(rounded(3072, 4096), Some((4096, 8192)));
        assert_eq!(rounded(2048, 32768), Some((8192, 32768)));
        assert_eq!(rounded(8192, 17000), Some((8192, 20480)));
        assert_eq!(rounded(16384, 122881), None);
    }
}
