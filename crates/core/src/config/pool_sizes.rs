//! Works out a pool's sizes from the keys that it sets, and refuses those that its capacity does not offer.

use super::error::{Problem, require};
use super::microvm;
use super::pool_section::PoolSection;
use crate::backend::Backend;
use crate::model::size::{INCLUDED_DISK_GIB, MAX_DISK_GIB, Size};

pub(super) fn size(section: &PoolSection) -> Result<Size, Problem> {
    if section.backend() == Backend::Microvm {
        return microvm::size(section);
    }
    for (key, disk) in [("disk", section.disk), ("max_disk", section.max_disk)] {
        require(
            disk.is_none() || section.backend() == Backend::Fargate,
            key,
            "applies to Fargate only; a capacity provider's instances bring their own disk",
        )?;
        require(
            disk.is_none_or(|gib| (INCLUDED_DISK_GIB..=MAX_DISK_GIB).contains(&gib)),
            key,
            "Fargate offers 20GB to 200GB",
        )?;
    }
    if section.backend() == Backend::Instances {
        check_instance_sizes(section)?;
    }
    let cpu = section.cpu.unwrap_or(2048);
    let wanted = Size {
        cpu,
        memory_mib: section.memory.unwrap_or(cpu.saturating_mul(2)),
        disk_gib: section.disk.unwrap_or(INCLUDED_DISK_GIB),
    };
    let mut size = section
        .backend()
        .round_up(wanted)
        .ok_or_else(|| too_large(if cpu > 16384 { "cpu" } else { "memory" }))?;
    if section.cpu.is_none() && size.memory_mib > wanted.memory_mib {
        // The pool leaves `cpu` unset, so it may get fewer CPUs than the default to fit the memory that it chose.
        let smaller = [1024, 512, 256].map(|cpu| Size { cpu, ..wanted });
        size =
            smaller.into_iter().find(|size| Backend::Fargate.round_up(*size) == Some(*size)).unwrap_or(size);
    }
    let instead = no_such_size("", size);
    require(section.memory.is_none_or(|mib| mib == size.memory_mib), "memory", &instead)?;
    require(section.cpu.is_none_or(|cpu| cpu == size.cpu), "cpu", instead)?;
    Ok(size)
}

/// Returns `None` if the pool sets no limit, which leaves size labels off.
pub(super) fn max_size(section: &PoolSection, size: Size) -> Result<Option<Size>, Problem> {
    if section.max_cpu.or(section.max_memory).or(section.max_disk).is_none() {
        return Ok(None);
    }
    let wanted = Size {
        cpu: section.max_cpu.unwrap_or(size.cpu),
        memory_mib: section.max_memory.unwrap_or(size.memory_mib),
        disk_gib: section.max_disk.unwrap_or(size.disk_gib),
    };
    require(wanted.cpu >= size.cpu, "max_cpu", "is less than the pool's cpu")?;
    require(wanted.memory_mib >= size.memory_mib, "max_memory", "is less than the pool's memory")?;
    require(wanted.disk_gib >= size.disk_gib, "max_disk", "is less than the pool's disk")?;
    // A limit that the pool leaves out is raised to what the other limits need.
    let needed = section
        .backend()
        .round_up(wanted)
        .ok_or_else(|| too_large(if wanted.cpu > 16384 { "max_cpu" } else { "max_memory" }))?;
    let instead = no_such_size("max_", needed);
    require(section.max_memory.is_none_or(|mib| mib == needed.memory_mib), "max_memory", &instead)?;
    require(section.max_cpu.is_none_or(|cpu| cpu == needed.cpu), "max_cpu", instead)?;
    Ok(Some(needed))
}

/// Checks the sizes of a pool on instances. Unlike on Fargate, which has a table of sizes, any size will do that ECS
/// accepts and an instance can hold.
fn check_instance_sizes(section: &PoolSection) -> Result<(), Problem> {
    for (key, cpu) in [("cpu", section.cpu), ("max_cpu", section.max_cpu)] {
        let in_range = cpu.is_none_or(|units| (128..=192 * 1024).contains(&units));
        require(in_range, key, "must be from 0.125 to 192 vCPUs")?;
    }
    for (key, memory) in [("memory", section.memory), ("max_memory", section.max_memory)] {
        require(memory.is_none_or(|mib| mib <= 4096 * 1024), key, "must be from 256MB to 4096GB")?;
    }
    Ok(())
}

fn too_large(key: &str) -> Problem {
    Problem::at(key, "Fargate offers at most 16 vCPUs and 120GB")
}

fn no_such_size(prefix: &str, next: Size) -> String {
    let cpu = next.vcpus();
    let memory = next.memory_gib();
    format!("Fargate has no such size; the next is {prefix}cpu = {cpu}, {prefix}memory = \"{memory}GB\"")
}
