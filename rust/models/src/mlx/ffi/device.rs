//! What MLX says of its default device.

use std::ffi::CStr;
use std::ptr;

use mlx_sys as sys;

use super::lists::Owned;

pub(crate) fn is_cuda_available() -> bool {
    let mut available = false;
    // SAFETY: it writes one value.
    unsafe { sys::mlx_cuda_is_available(&raw mut available) == 0 && available }
}

pub(crate) struct DeviceInfo(Owned<sys::mlx_device_info, i32>);

impl DeviceInfo {
    pub(crate) fn of_default() -> Option<Self> {
        let device = mlx_rs::Device::try_default().ok()?;
        let kind = device.get_type().ok()?;
        // SAFETY: both handles are new, and the getter writes only the second.
        unsafe {
            let device = Owned(sys::mlx_device_new_type(kind.into(), 0), sys::mlx_device_free);
            let mut info = Owned(sys::mlx_device_info_new(), sys::mlx_device_info_free);
            (sys::mlx_device_info_get(&raw mut info.0, device.0) == 0).then_some(Self(info))
        }
    }

    pub(crate) fn size(&self, key: &CStr) -> Option<usize> {
        let mut size = 0;
        // SAFETY: the handle is live, and the getter writes one value.
        let status =
            unsafe { sys::mlx_device_info_get_size(&raw mut size, self.0.0, key.as_ptr()) };
        (status == 0).then_some(size)
    }

    pub(crate) fn text(&self, key: &CStr) -> Option<String> {
        let mut text = ptr::null();
        // SAFETY: the handle is live, and on success `text` is a C string that it owns.
        unsafe {
            let status = sys::mlx_device_info_get_string(&raw mut text, self.0.0, key.as_ptr());
            (status == 0).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}
