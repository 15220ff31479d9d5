//! The catalogue of GPUs.

use util::{
    parse::normalized,
    text::{quoted, suggest},
};

use crate::CostError;

/// A GPU of the catalogue. [`Hardware`](crate::Hardware) can override each figure.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Gpu {
    /// Such as `H100`. A part that differs only in its memory is `H100-64GB`.
    pub name: &'static str,
    /// Memory, in GiB.
    pub memory_gib: f64,
    /// Memory bandwidth, in GB/s.
    pub memory_gb_s: f64,
    /// Dense 16-bit matrix TFLOP/s.
    pub tflops: f64,
    /// Dense 32-bit matrix TFLOP/s, in TF32 where the GPU has it.
    pub fp32_tflops: f64,
    /// Dense 8-bit matrix TFLOP/s, if it has FP8.
    pub fp8_tflops: Option<f64>,
    /// Whether it computes in bf16.
    pub bf16: bool,
    /// Whether the GPUs of a node are joined by NVLink.
    pub nvlink: bool,
    /// With NVLink, its rate one way, in GB/s. Without, the bus bandwidth measured over PCIe.
    pub link_gb_s: f64,
    /// The network rate that is assumed for each GPU, in Gb/s: that of the usual server.
    pub network_gbps_per_gpu: f64,
    /// Where the figures come from.
    pub source: &'static str,
}

pub(crate) const GIB: f64 = (1u64 << 30) as f64;

/// The bus bandwidth of an all-gather, measured on 8 A100 cards over PCIe 4.
pub(crate) const PCIE_GB_S: f64 = 11.6;

const A100: Gpu = Gpu {
    name: "A100",
    memory_gib: 80.0,
    memory_gb_s: 2039.0,
    tflops: 312.0,
    fp32_tflops: 156.0,
    fp8_tflops: None,
    bf16: true,
    nvlink: true,
    link_gb_s: 300.0,
    network_gbps_per_gpu: 200.0,
    source: "NVIDIA's A100 SXM specification",
};

const H100: Gpu = Gpu {
    name: "H100",
    memory_gb_s: 3350.0,
    tflops: 989.0,
    fp32_tflops: 494.5,
    fp8_tflops: Some(1979.0),
    link_gb_s: 450.0,
    network_gbps_per_gpu: 400.0,
    source: "NVIDIA's H100 SXM specification",
    ..A100
};

const GB200: Gpu = Gpu {
    name: "GB200",
    memory_gib: 186.0,
    memory_gb_s: 8000.0,
    tflops: 2500.0,
    fp32_tflops: 1250.0,
    fp8_tflops: Some(5000.0),
    link_gb_s: 900.0,
    source: "NVIDIA's GB200 NVL72 specification, for one GPU",
    ..H100
};

const CATALOGUE: [Gpu; 16] = [
    Gpu {
        name: "V100",
        memory_gib: 32.0,
        memory_gb_s: 900.0,
        tflops: 125.0,
        fp32_tflops: 15.7,
        bf16: false,
        link_gb_s: 150.0,
        network_gbps_per_gpu: 50.0,
        source: "NVIDIA's V100 SXM2 specification",
        ..A100
    },
    A100,
    Gpu { name: "A100-40GB", memory_gib: 40.0, memory_gb_s: 1555.0, ..A100 },
    Gpu {
        name: "A100-64GB",
        memory_gib: 64.0,
        memory_gb_s: 1631.0,
        source: "as A100; bandwidth derived, as four of its five memory stacks",
        ..A100
    },
    Gpu {
        name: "A100-PCIe",
        memory_gb_s: 1935.0,
        nvlink: false,
        link_gb_s: PCIE_GB_S,
        network_gbps_per_gpu: 25.0,
        source: "NVIDIA's A100 PCIe specification; link from an nccl-tests all-gather on 8 cards",
        ..A100
    },
    H100,
    Gpu {
        name: "H100-64GB",
        memory_gib: 64.0,
        memory_gb_s: 1600.0,
        source: "as H100; bandwidth derived, as four of the six HBM2e stacks of H100-HBM2e-500W",
        ..H100
    },
    Gpu {
        name: "H100-HBM2e-500W",
        memory_gib: 96.0,
        memory_gb_s: 2400.0,
        tflops: 835.0,
        fp32_tflops: 417.5,
        fp8_tflops: Some(1670.0),
        source: "torchtitan's benchmark notes; rates of the NVL part, the lower bound that its paper gives",
        ..H100
    },
    Gpu {
        name: "H800",
        link_gb_s: 200.0,
        source: "as H100; 8 NVLinks of 25 GB/s, from an NCCL topology dump",
        ..H100
    },
    Gpu {
        name: "H200",
        memory_gib: 141.0,
        memory_gb_s: 4800.0,
        source: "NVIDIA's H200 SXM specification",
        ..H100
    },
    Gpu {
        name: "GH200",
        memory_gib: 96.0,
        memory_gb_s: 4000.0,
        network_gbps_per_gpu: 200.0,
        source: "NVIDIA's GH200 specification, with HBM3",
        ..H100
    },
    Gpu {
        name: "B200",
        memory_gib: 180.0,
        tflops: 2250.0,
        fp32_tflops: 1125.0,
        fp8_tflops: Some(4500.0),
        source: "NVIDIA's DGX B200 specification, for one GPU",
        ..GB200
    },
    GB200,
    Gpu {
        name: "GB300",
        memory_gib: 288.0,
        network_gbps_per_gpu: 800.0,
        source: "NVIDIA's GB300 NVL72 specification, for one GPU; the memory of B300",
        ..GB200
    },
    Gpu {
        name: "L40S",
        memory_gib: 44.7,
        memory_gb_s: 864.0,
        tflops: 362.0,
        fp32_tflops: 183.0,
        fp8_tflops: Some(733.0),
        bf16: true,
        nvlink: false,
        link_gb_s: PCIE_GB_S,
        network_gbps_per_gpu: 25.0,
        source: "NVIDIA's L40S specification, with 48 GB taken as decimal; link as A100-PCIe",
    },
    Gpu {
        name: "RTX-4090",
        memory_gib: 24.0,
        memory_gb_s: 1008.0,
        tflops: 165.2,
        fp32_tflops: 82.6,
        fp8_tflops: Some(330.3),
        bf16: true,
        nvlink: false,
        link_gb_s: 2.6,
        network_gbps_per_gpu: 10.0,
        source: "NVIDIA's Ada figures with 32-bit sums; link from an nccl-tests all-gather on 8 cards",
    },
];

/// Form factors that a name may include. The catalogue's GPUs are SXM parts unless they say otherwise.
const SUFFIXES: [&str; 4] = ["sxm2", "sxm4", "sxm5", "sxm"];

impl Gpu {
    /// Every GPU that [`named`](Self::named) knows.
    pub fn catalogue() -> &'static [Self] {
        &CATALOGUE
    }

    /// The GPU of that name, in any letter case, such as `h100` or `NVIDIA A100-SXM4-40GB`.
    ///
    /// # Errors
    /// An unknown name, with the nearest known one.
    pub fn named(name: &str) -> Result<Self, CostError> {
        let mut wanted = normalized(name);
        for word in ["nvidia", "geforce", "tesla"].into_iter().chain(SUFFIXES) {
            wanted = wanted.replace(word, "");
        }
        let is_wanted = |gpu: &&Self| {
            let name = normalized(gpu.name);
            // The same GPU with another kind of memory is another part.
            let kind = if gpu.memory_gb_s > 4000.0 { "hbm3e" } else { "hbm3" };
            let wanted = wanted.replacen(kind, "", 1);
            name == wanted || name == wanted.replacen(&format!("{}gb", gpu.memory_gib), "", 1)
        };
        CATALOGUE.iter().find(is_wanted).copied().ok_or_else(|| {
            let hint = suggest(name, CATALOGUE.map(|gpu| gpu.name));
            let fix = format!("{hint}. For another GPU, name the nearest and override its figures");
            CostError::new("gpu", format!("unknown GPU {}", quoted(name)), fix)
        })
    }

    /// The part that is sold with that much memory, if this GPU has one.
    pub(crate) fn with_memory(self, gib: f64) -> Self {
        let name = format!("{}-{gib}GB", self.name);
        CATALOGUE.iter().find(|gpu| gpu.name == name).copied().unwrap_or(self)
    }
}
