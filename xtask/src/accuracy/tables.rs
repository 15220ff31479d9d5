//! nccl-tests tables, from the index of `topology/measured`.

use std::path::Path;

use anyhow::Result;
use meshplan::{
    Cluster,
    cost::{
        Collective, Gpu, Hardware,
        calibration::{Constants, idle_collective},
    },
};
use serde::Deserialize;

/// Training sends no smaller buffers, and protocols that we do not model decide their time.
const LEAST_BYTES: f64 = (1 << 20) as f64;

#[derive(Deserialize)]
struct Row {
    hardware: String,
    nodes: u32,
    gpus_per_node: u32,
    collective: String,
    /// Bytes, microseconds and bus bandwidth.
    rows: Vec<[f64; 3]>,
}

pub struct Table {
    /// The description of the machine.
    pub machine: String,
    hardware: Hardware,
    cluster: Cluster,
    collective: Collective,
    rows: Vec<[f64; 3]>,
}

/// The tables of healthy NVLink machines, and how many others there are.
pub fn read(folder: &Path) -> Result<(Vec<Table>, usize)> {
    let rows: Vec<Row> = crate::json_lines::read(&folder.join("topology/measured/index.jsonl"))?;
    let all = rows.len();
    let tables: Vec<Table> = rows.into_iter().filter_map(Table::new).collect();
    let others = all - tables.len();
    Ok((tables, others))
}

impl Table {
    fn new(row: Row) -> Option<Self> {
        let parts = || row.hardware.split(',').map(str::trim);
        // A PCIe card's link figure was read off these same tables.
        let mut names = parts().chain(parts().flat_map(str::split_whitespace));
        let gpu = names.find_map(|part| Gpu::named(part).ok()).filter(|gpu| gpu.nvlink)?;
        let stated = parts().find_map(|part| {
            let (count, rate) = part.split_once(" Gb/s")?.0.split_once(" x ")?;
            Some(count.parse::<f64>().ok()? * rate.parse::<f64>().ok()?)
        });
        let gbps = stated.unwrap_or(gpu.network_gbps_per_gpu * f64::from(row.gpus_per_node));
        // Under a quarter of the NICs' rate, the transport is broken: a case for `meshplan doctor`.
        let peak = row.rows.iter().map(|row| row[2]).fold(0.0, f64::max);
        if row.nodes > 1 && peak < gbps / 8.0 / 4.0 {
            return None;
        }
        Some(Self {
            hardware: Hardware::new(gpu).network_gbps(gbps),
            cluster: Cluster::builder()
                .nodes(row.nodes)
                .ranks_per_node(row.gpus_per_node)
                .build()
                .ok()?,
            collective: match row.collective.as_str() {
                "all_gather" => Collective::AllGather,
                "reduce_scatter" => Collective::ReduceScatter,
                "all_reduce" => Collective::AllReduce,
                _ => return None,
            },
            rows: row.rows.iter().copied().filter(|row| row[0] >= LEAST_BYTES).collect(),
            machine: row.hardware,
        })
    }

    /// Estimated over measured time, for each size.
    pub fn ratios(&self, constants: &Constants) -> Vec<f64> {
        let ratio = |&[bytes, micros, _]: &[f64; 3]| {
            let time =
                idle_collective(&self.hardware, &self.cluster, constants, self.collective, bytes);
            time.map_or(f64::NAN, |seconds| seconds * 1e6 / micros)
        };
        self.rows.iter().map(ratio).collect()
    }
}
