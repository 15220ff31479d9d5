//! The speeds that NCCL gives a channel, and how it counts channels.

use crate::NcclVersion;

/// Every ring of a communicator runs at one of these, in GB/s, fastest first.
pub(super) fn speeds(sm: u32, network: bool) -> Vec<f64> {
    const HOPPER: [f64; 13] = [48., 45., 42., 40., 30., 24., 22., 20., 17.5, 15., 12., 6., 3.];
    const SLOW_NICS: [f64; 4] = [2.4, 1.2, 0.24, 0.12];
    let speeds: &[&[f64]] = match (sm, network) {
        (100.., false) => &[&[90., 80., 70., 60., 50., 45., 40., 30., 24., 20., 19., 18.]],
        (90.., false) => &[&[60., 50., 40., 30., 24., 20., 15., 12., 11., 6., 3.]],
        (_, false) => &[&[40., 30., 20., 18., 15., 12., 10., 9., 7., 6., 5., 4., 3.]],
        (100.., true) => &[&[96., 86., 80., 48., 45.1], &HOPPER[2..], &SLOW_NICS],
        (90.., true) => &[&HOPPER, &SLOW_NICS],
        (_, true) => {
            &[&[48., 30., 28., 24., 20., 18., 15., 12., 10., 9., 7., 6., 5., 4., 3.], &SLOW_NICS]
        }
    };
    speeds.concat()
}

/// What NCCL assumes for the one ring that it makes up when none fits.
pub(super) const FALLBACK_GB_S: f64 = 0.1;

pub(super) fn max_channels(nccl: NcclVersion) -> usize {
    if nccl.since(25) { 32 } else { 16 }
}

/// How many channels NCCL makes of `rings`. It runs a fast ring as two.
pub(super) fn channels(rings: usize, speed: f64, sm: u32, nccl: NcclVersion) -> u32 {
    let is_one_channel = speed < 25.0 || (sm > 80 && rings > 4 && speed < 50.0);
    (if is_one_channel { rings } else { max_channels(nccl).min(2 * rings) }) as u32
}
