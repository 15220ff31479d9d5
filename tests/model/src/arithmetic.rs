//! Reductions by NCCL's numbers for types and operations.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

const PRODUCT: i32 = 1;
const MAX: i32 = 2;
const MIN: i32 = 3;
const AVERAGE: i32 = 4;

/// The bytes of one element, or `None` for a number that is no type.
pub fn size_of_type(dtype: i32) -> Option<usize> {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1].get(usize::try_from(dtype).ok()?).copied()
}

macro_rules! reduce_as {
    ($type:ty, $op:expr, $inputs:expr, $wide:ty, $narrow:expr) => {{
        let size = size_of::<$type>();
        let count = <$wide>::from($inputs.len() as u32);
        let mut result = Vec::with_capacity($inputs[0].len());
        for at in (0..$inputs[0].len()).step_by(size) {
            let values = $inputs.iter().map(|input| {
                <$wide>::from(bytemuck::pod_read_unaligned::<$type>(&input[at..at + size]))
            });
            let total = values.reduce(|a, b| match $op {
                PRODUCT => a * b,
                MAX => a.max(b),
                MIN => a.min(b),
                _ => a + b,
            });
            let total = total.unwrap();
            let value: $type = $narrow(if $op == AVERAGE { total / count } else { total });
            result.extend_from_slice(bytemuck::bytes_of(&value));
        }
        result
    }};
}

/// Combines one or more equally long `inputs`, element by element.
pub fn reduce(dtype: i32, op: i32, inputs: &[Vec<u8>]) -> Vec<u8> {
    match dtype {
        0 => reduce_as!(i8, op, inputs, i128, |wide| wide as i8),
        1 => reduce_as!(u8, op, inputs, i128, |wide| wide as u8),
        2 => reduce_as!(i32, op, inputs, i128, |wide| wide as i32),
        3 => reduce_as!(u32, op, inputs, i128, |wide| wide as u32),
        4 => reduce_as!(i64, op, inputs, i128, |wide| wide as i64),
        5 => reduce_as!(u64, op, inputs, i128, |wide| wide as u64),
        6 => reduce_as!(f16, op, inputs, f64, f16::from_f64),
        7 => reduce_as!(f32, op, inputs, f64, |wide| wide as f32),
        8 => reduce_as!(f64, op, inputs, f64, |wide| wide),
        9 => reduce_as!(bf16, op, inputs, f64, bf16::from_f64),
        10 => reduce_as!(F8E4M3, op, inputs, f64, F8E4M3::from_f64),
        _ => reduce_as!(F8E5M2, op, inputs, f64, F8E5M2::from_f64),
    }
}
