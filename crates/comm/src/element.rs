//! The element types and reductions of collectives.

use std::{
    convert::identity,
    fmt,
    ops::{Add, Mul},
};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

/// How a reduction combines the members' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The sum divided by the group's size. For integers the sum wraps first, and the result rounds
    /// towards zero. For floats, NCCL multiplies each value by the size's reciprocal, rounded to
    /// the element type. That is too coarse for 8-bit floats, so they are refused.
    Average,
    /// The product. Integers wrap.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

/// A type that buffers hold: [`F8E4M3`], [`F8E5M2`], `f16`, `bf16`, `f32`, `f64`, `i8`, `u8`, `i32`,
/// `u32`, `i64` or `u64`. NCCL has no 16-bit integers.
pub trait Element:
    Arithmetic + Copy + Default + PartialEq + fmt::Debug + Send + Sync + 'static
{
}

/// Seals [`Element`], and holds what the threads back end computes with.
pub trait Arithmetic: bytemuck::Pod {
    const DTYPE: DType;
    /// What sums are kept in, so that an average of 16-bit floats does not overflow on the way.
    type Wide: Copy + Default;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn wide_sum(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn wide_product(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn least(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn greatest(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn divide(sum: Self::Wide, count: u32) -> Self::Wide;
}

/// An element type at run time, numbered as NCCL numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    F8E4M3,
    F8E5M2,
}

impl DType {
    #[inline]
    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident, $wide:ty, $narrow:expr, $sum:ident, $product:ident, $divided_as:ty) => {
        impl Element for $type {}

        impl Arithmetic for $type {
            const DTYPE: DType = DType::$dtype;
            type Wide = $wide;

            fn widen(self) -> $wide {
                self.into()
            }

            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }

            fn wide_sum(a: $wide, b: $wide) -> $wide {
                a.$sum(b)
            }

            fn wide_product(a: $wide, b: $wide) -> $wide {
                a.$product(b)
            }

            fn least(a: $wide, b: $wide) -> $wide {
                a.min(b)
            }

            fn greatest(a: $wide, b: $wide) -> $wide {
                a.max(b)
            }

            fn divide(sum: $wide, count: u32) -> $wide {
                (sum as $divided_as / count as $divided_as) as $wide
            }
        }
    };
}

element!(i8, I8, i8, identity, wrapping_add, wrapping_mul, i32);
element!(u8, U8, u8, identity, wrapping_add, wrapping_mul, u32);
element!(i32, I32, i32, identity, wrapping_add, wrapping_mul, i32);
element!(u32, U32, u32, identity, wrapping_add, wrapping_mul, u32);
element!(i64, I64, i64, identity, wrapping_add, wrapping_mul, i64);
element!(u64, U64, u64, identity, wrapping_add, wrapping_mul, u64);
element!(f16, F16, f32, f16::from_f32, add, mul, f32);
element!(bf16, Bf16, f32, bf16::from_f32, add, mul, f32);
element!(f32, F32, f32, identity, add, mul, f32);
element!(f64, F64, f64, identity, add, mul, f64);
element!(F8E4M3, F8E4M3, f32, F8E4M3::from_f32, add, mul, f32);
element!(F8E5M2, F8E5M2, f32, F8E5M2::from_f32, add, mul, f32);
