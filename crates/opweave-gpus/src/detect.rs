//! Which GPUs this process may hand out.

use std::env;
use std::process::{Command, Stdio};

/// The ids in `CUDA_VISIBLE_DEVICES` if that is set, or else the indexes that `nvidia-smi -L`
/// lists, which count in PCI bus order. Empty on a host without GPUs.
///
/// `nvidia-smi` can take a second, so call this only for a job that wants GPUs.
pub fn detect() -> Vec<String> {
    if let Some(visible) = env::var_os("CUDA_VISIBLE_DEVICES") {
        return visible_ids(&visible.to_string_lossy());
    }
    match Command::new("nvidia-smi")
        .arg("-L")
        .stdin(Stdio::null())
        .output()
    {
        Ok(output) => listed_indexes(&String::from_utf8_lossy(&output.stdout)),
        Err(_) => Vec::new(),
    }
}

/// Like CUDA, stops at the first entry that names no device, such as `-1`.
fn visible_ids(list: &str) -> Vec<String> {
    let names_device =
        |id: &&str| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    let ids = list.split(',').map(str::trim).take_while(names_device);
    ids.map(str::to_owned).collect()
}

fn listed_indexes(listing: &str) -> Vec<String> {
    let index = |line: &str| {
        line.strip_prefix("GPU ")?
            .split_once(':')?
            .0
            .parse::<u32>()
            .ok()
    };
    listing
        .lines()
        .filter_map(index)
        .map(|index| index.to_string())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_end_at_the_first_invalid_entry() {
        assert_eq!(visible_ids("2, GPU-8f6d,-1,3"), ["2", "GPU-8f6d"]);
        assert!(visible_ids("").is_empty());
        assert!(visible_ids("NoDevFiles").is_empty());
    }

    #[test]
    fn a_listing_gives_whole_gpus_only() {
        let listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb Device 0: (UUID: MIG-b)\nGPU 1: A100 (UUID: GPU-c)\n";
        assert_eq!(listed_indexes(listing), ["0", "1"]);
        assert!(listed_indexes("No devices were found\n").is_empty());
    }
}
