//! CUDA C++ to machine code, with NVRTC.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};

/// The machine code for a device of this generation, or the compiler's complaints.
pub fn compile(source: Vec<u8>, generation: usize) -> Result<Vec<u8>, String> {
    let source = CString::new(source).map_err(|error| error.to_string())?;
    let program = result::create_program(&source, None).map_err(|error| error.to_string())?;
    let options = [
        format!("--gpu-architecture=sm_{generation}"),
        "--prec-div=false".into(),
        "--prec-sqrt=false".into(),
    ];
    // SAFETY: the program is alive until the last call, and the binary has the size that it reports.
    unsafe {
        let binary = result::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut binary = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program, binary.as_mut_ptr().cast()).result().map(|()| binary)
        });
        let binary = binary.map_err(|error| {
            let log = result::get_program_log(program).unwrap_or_default();
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
            format!("{error}: {}", log.to_string_lossy())
        });
        result::destroy_program(program).map_err(|error| error.to_string())?;
        binary
    }
}

/// Its version, if it is installed.
pub fn version() -> Option<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: loading NVIDIA's library has no conditions, and the call only writes the two numbers.
    unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() }
        .then_some((major, minor))
}
