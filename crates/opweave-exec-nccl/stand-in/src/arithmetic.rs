//! Reducing as NCCL's kernels do, which is not as the host does.

use half::{bf16, f16};

use crate::broken;

/// The numbers are those of `ncclDataType_t` and `ncclRedOp_t`. Each step is in the element's own
/// type. An average of integers is a sum that is divided, and one of floats a sum of products with
/// `1 / members`. `min` and `max` drop a NaN.
pub fn reduce(dtype: u32, op: u32, parts: &[Vec<u8>]) -> Vec<u8> {
    let members = parts.len();
    macro_rules! each {
        ($type:ty, $add:expr, $multiply:expr, $before:expr, $after:expr) => {{
            let combine: fn($type, $type) -> $type = match op {
                0 | 4 => $add,
                1 => $multiply,
                2 => <$type>::max,
                3 => <$type>::min,
                _ => broken("an operation is one that NCCL has"),
            };
            let element = |index: usize| {
                let read = |part: &Vec<u8>| <$type>::from_le_bytes(part.as_chunks().0[index]);
                let numbers = parts.iter().map(read);
                match op {
                    4 => numbers.map($before).reduce(combine).map($after).unwrap(),
                    _ => numbers.reduce(combine).unwrap(),
                }
            };
            (0..parts[0].len() / size_of::<$type>())
                .map(element)
                .flat_map(<$type>::to_le_bytes)
                .collect()
        }};
    }
    macro_rules! integer {
        ($type:ty) => {
            each!(
                $type,
                <$type>::wrapping_add,
                <$type>::wrapping_mul,
                |x| x,
                |sum| sum / members as $type
            )
        };
    }
    macro_rules! float {
        ($type:ty, $share:expr) => {
            each!($type, |a, b| a + b, |a, b| a * b, |x| x * $share, |sum| sum)
        };
    }
    let share = 1.0 / members as f64;
    match dtype {
        0 => integer!(i8),
        1 => integer!(u8),
        2 => integer!(i32),
        3 => integer!(u32),
        4 => integer!(i64),
        5 => integer!(u64),
        6 => float!(f16, f16::from_f64(share)),
        7 => float!(f32, share as f32),
        8 => float!(f64, share),
        _ => float!(bf16, bf16::from_f64(share)),
    }
}
