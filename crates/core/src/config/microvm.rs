//! Refuses the sizes and options that MicroVMs cannot give, and names the nearest that they can.

use super::Pool;
use super::error::{Problem, require};
use super::pool_section::PoolSection;
use crate::backend::{Backend, MAX_MICROVM_LIFETIME, MICROVM_SIZES};
use crate::model::size::Size;
use crate::time::minutes;

const DEFAULT_SIZE: Size = MICROVM_SIZES[3];
const LARGEST_SIZE: Size = MICROVM_SIZES[4];

pub(super) fn size(section: &PoolSection) -> Result<Size, Problem> {
    let limits =
        [("max_cpu", section.max_cpu), ("max_memory", section.max_memory), ("max_disk", section.max_disk)];
    for (key, limit) in limits {
        require(
            limit.is_none(),
            key,
            "a MicroVM's size belongs to its image, so labels cannot change it; add a pool for each size. \
             Every MicroVM can already burst to four times its cpu and memory",
        )?;
    }
    let PoolSection { cpu, memory, disk, .. } = *section;
    let least = if cpu.or(memory).is_none() {
        // A small disk alone does not ask for fewer CPUs.
        Size { disk_gib: disk.unwrap_or(0), ..DEFAULT_SIZE }
    } else {
        Size { cpu: cpu.unwrap_or(0), memory_mib: memory.unwrap_or(0), disk_gib: disk.unwrap_or(0) }
    };
    let size = Backend::Microvm.round_up(least).unwrap_or(LARGEST_SIZE);
    let beyond = if least.fits(size) {
        ", which can burst to four times that cpu and memory"
    } else {
        ", the largest, which can burst to 16 vCPUs and 32GB. For more, use Fargate or a capacity_provider"
    };
    let instead = format!(
        "MicroVMs have no such size; the nearest is cpu = {}, memory = \"{}GB\", disk = \"{}GB\"{beyond}",
        size.vcpus(),
        size.memory_gib(),
        size.disk_gib
    );
    for (key, written, offered) in
        [("cpu", cpu, size.cpu), ("memory", memory, size.memory_mib), ("disk", disk, size.disk_gib)]
    {
        require(written.is_none_or(|written| written == offered), key, &instead)?;
    }
    Ok(size)
}

pub(super) fn check(pool: &Pool) -> Result<(), Problem> {
    let unsupported = [
        ("spot", pool.spot, "MicroVMs have no Spot price; architecture = \"arm64\" costs about 15% less"),
        (
            "image",
            pool.image.is_some(),
            "a MicroVM's image is built in your account; add to it with `packages`, or set `dockerfile` to \
             a file that starts FROM this image",
        ),
        (
            "image_credentials",
            pool.image_credentials.is_some(),
            "a MicroVM's image can be built only from public images and from ECR; copy the image to ECR, \
             and name it in a `dockerfile`",
        ),
        (
            "secrets",
            !pool.secrets.is_empty(),
            "Lambda gives a MicroVM no secrets; keep them in the forge, or give the pool a task_role that \
             lets a step read them",
        ),
    ];
    for (key, is_set, message) in unsupported {
        require(!is_set, key, message)?;
    }
    time_limits(pool)
}

fn time_limits(pool: &Pool) -> Result<(), Problem> {
    let limits = pool.limits;
    let without_job = limits.longest_task() - limits.job();
    let cause = "a MicroVM lasts 8 hours at most, which has to cover its boot, its idle time and its job";
    let most = MAX_MICROVM_LIFETIME.saturating_sub(without_job);
    if most < minutes(1) {
        let most = MAX_MICROVM_LIFETIME.saturating_sub(limits.longest_task() - limits.idle()).as_secs() / 60;
        let fix = if most == 0 {
            "lower this and job_timeout".into()
        } else {
            format!("the nearest is \"{most}m\"")
        };
        return Err(Problem::at("idle_timeout", format!("{cause}; {fix}")));
    }
    let most_minutes = most.as_secs() / 60;
    require(
        limits.job() <= most,
        "job_timeout",
        format!(
            "{cause}; with this idle_timeout and boot_timeout, the nearest is \"{}h {}m\"",
            most_minutes / 60,
            most_minutes % 60
        ),
    )
}
