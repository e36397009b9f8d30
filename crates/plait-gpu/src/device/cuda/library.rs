//! Large matrix products, with cuBLASLt.

use std::{collections::HashMap, ptr};

use cudarc::{
    cublaslt::{
        result::{self, CublasError},
        sys::{self, cublasLtMatrixLayoutAttribute_t as LayoutAttribute, cudaDataType_t as Type},
    },
    driver::sys::CUstream,
};

use crate::device::LibraryProduct;

pub const WORKSPACE_BYTES: usize = 32 << 20;
/// Shapes follow the lengths of prompts, so the plans for them are dropped now and then.
const MOST_PLANS: usize = 4096;

/// Its version, if it is installed.
pub fn version() -> Option<usize> {
    // SAFETY: loading NVIDIA's library and asking for its version have no conditions.
    unsafe { sys::is_culib_present().then(|| sys::cublasLtGetVersion()) }
}

/// The layouts of the weights, the input and the output, and the algorithm for them.
struct Plan([sys::cublasLtMatrixLayout_t; 3], Option<sys::cublasLtMatmulAlgo_t>);

impl Drop for Plan {
    fn drop(&mut self) {
        for layout in self.0.into_iter().filter(|layout| !layout.is_null()) {
            // SAFETY: this plan made the layout, and nothing else has it.
            let _ = unsafe { result::destroy_matrix_layout(layout) };
        }
    }
}

pub struct Library {
    handle: sys::cublasLtHandle_t,
    operation: sys::cublasLtMatmulDesc_t,
    preference: sys::cublasLtMatmulPreference_t,
    plans: HashMap<[usize; 7], Plan>,
}

impl Library {
    pub fn new() -> Result<Self, CublasError> {
        use sys::{
            cublasLtMatmulDescAttributes_t as Operation,
            cublasLtMatmulPreferenceAttributes_t as Preference,
        };
        const TRANSPOSED: i32 = 1;
        /// That of a member's part of a row, which is eight floats.
        const ALIGNMENT: u32 = 32;
        let library = Self {
            handle: result::create_handle()?,
            operation: result::create_matmul_desc(
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                Type::CUDA_R_32F,
            )?,
            preference: result::create_matmul_pref()?,
            plans: HashMap::new(),
        };
        // SAFETY: the descriptors were just made, and each attribute has the type that it is given.
        unsafe {
            let transposed = Operation::CUBLASLT_MATMUL_DESC_TRANSA;
            result::set_matmul_desc_attribute(
                library.operation,
                transposed,
                ptr::from_ref(&TRANSPOSED).cast(),
                4,
            )?;
            let workspace = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            result::set_matmul_pref_attribute(
                library.preference,
                workspace,
                ptr::from_ref(&WORKSPACE_BYTES).cast(),
                8,
            )?;
            for side in [
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                result::set_matmul_pref_attribute(
                    library.preference,
                    side,
                    ptr::from_ref(&ALIGNMENT).cast(),
                    4,
                )?;
            }
        }
        Ok(library)
    }

    fn plan(&self, product: &LibraryProduct, rows: usize) -> Result<Plan, CublasError> {
        let LibraryProduct { members, outputs, inputs, weights, input, output } = *product;
        // Matrices go column by column here: type, height, width, and the steps to the next column
        // and to the next member.
        let matrices = [
            (Type::CUDA_R_16BF, inputs, outputs, inputs, weights.1),
            (Type::CUDA_R_16BF, inputs, rows, 2 * input.stride, inputs),
            (Type::CUDA_R_32F, outputs, rows, output.stride, outputs),
        ];
        let mut plan = Plan([ptr::null_mut(); 3], None);
        for (layout, (kind, height, width, column, member)) in plan.0.iter_mut().zip(matrices) {
            *layout =
                result::create_matrix_layout(kind, height as u64, width as u64, column as i64)?;
            let (count, member) = (members as i32, member as i64);
            // SAFETY: the layout was just made, and each attribute has the type that it is given.
            unsafe {
                let batch = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
                result::set_matrix_layout_attribute(
                    *layout,
                    batch,
                    ptr::from_ref(&count).cast(),
                    4,
                )?;
                let step = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                result::set_matrix_layout_attribute(
                    *layout,
                    step,
                    ptr::from_ref(&member).cast(),
                    8,
                )?;
            }
        }
        let [a, b, c] = plan.0;
        // SAFETY: all the descriptors are alive.
        let best = unsafe {
            result::get_matmul_algo_heuristic(
                self.handle,
                self.operation,
                a,
                b,
                c,
                c,
                self.preference,
            )
        };
        plan.1 = Some(best?.algo);
        Ok(plan)
    }

    /// # Safety
    /// The product must lie within the buffer at `work`, and the `workspace` must have its size.
    pub unsafe fn multiply(
        &mut self,
        product: &LibraryProduct,
        rows: usize,
        [work, workspace]: [u64; 2],
        stream: CUstream,
    ) -> Result<(), CublasError> {
        let LibraryProduct { members, outputs, inputs, weights, input, output } = *product;
        let key = [members, outputs, inputs, weights.1, input.stride, output.stride, rows];
        if !self.plans.contains_key(&key) {
            if self.plans.len() == MOST_PLANS {
                self.plans.clear();
            }
            self.plans.insert(key, self.plan(product, rows)?);
        }
        let (Plan([a, b, c], algorithm), factors) = (&self.plans[&key], [1.0_f32, 0.0]);
        let at = |word: usize| (work + 4 * word as u64) as *mut std::ffi::c_void;
        let [one, zero] = factors.each_ref().map(|factor| ptr::from_ref(factor).cast());
        let (algorithm, out) =
            (algorithm.as_ref().map_or(ptr::null(), ptr::from_ref), at(output.start));
        // SAFETY: the caller vouches for the memory, and the layouts describe just that product.
        unsafe {
            result::matmul(
                self.handle,
                self.operation,
                one,
                zero,
                at(weights.0),
                *a,
                at(input.start),
                *b,
                out,
                *c,
                out,
                *c,
                algorithm,
                workspace as *mut _,
                WORKSPACE_BYTES,
                stream.cast(),
            )
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: it made these, and nothing else has them.
        let _ = unsafe {
            (
                result::destroy_matmul_pref(self.preference),
                result::destroy_matmul_desc(self.operation),
                result::destroy_handle(self.handle),
            )
        };
    }
}
