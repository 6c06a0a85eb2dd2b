//! `exo_rs.Image`, and what `Model.generate_image` and `Node.generate_image` share: their arguments
//! as a request, and its events as a result.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use exo_types::generation::{
    GeneratedImage, GenerationError, GenerationEvent, GenerationRequest, ImageFormat, ImageSize,
    MAX_INPUT_IMAGE_BYTES, Prompt,
};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyTuple};
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};
use serde_json::{Value, json};

use crate::error::{Error, Kind};
use crate::json::Json;
use crate::request::Keywords;

/// Each option but `seed`, and the field of the request that it sets.
const OPTIONS: [(&str, &str); 9] = [
    ("size", "size"),
    ("steps", "num_inference_steps"),
    ("quality", "quality"),
    ("guidance", "guidance"),
    ("negative_prompt", "negative_prompt"),
    ("sync_steps", "num_sync_steps"),
    ("previews", "partial_images"),
    ("format", "output_format"),
    ("compression", "output_compression"),
];
/// For a caller that takes previews, and does not say how many.
const DEFAULT_PREVIEWS: u32 = 3;

/// A picture that a model has made. A notebook shows it.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(crate) struct Image {
    file: Vec<u8>,
    format: ImageFormat,
    size: ImageSize,
    /// With the same prompt and options, it gives this picture again.
    #[pyo3(get)]
    seed: u64,
    /// All that the picture takes, in a preview too.
    #[pyo3(get)]
    steps: u32,
    /// How long it took.
    #[pyo3(get)]
    seconds: f64,
}

impl Image {
    pub(crate) fn new(image: GeneratedImage) -> Result<Self, Error> {
        let GeneratedImage { base64, format, size, seed, steps, seconds, .. } = image;
        let file = BASE64_STANDARD.decode(base64).map_err(|cause| Kind::Internal.error(cause))?;
        Ok(Self { file, format, size, seed, steps, seconds })
    }

    fn file_if<'py>(&self, py: Python<'py>, format: ImageFormat) -> Option<Bound<'py, PyBytes>> {
        (self.format == format).then(|| self.data(py))
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl Image {
    /// The bytes of its file.
    #[getter]
    fn data<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.file)
    }

    /// "png", "jpeg" or "webp".
    #[getter]
    #[gen_stub(override_return_type(type_repr = "builtins.str"))]
    fn format(&self) -> Json<ImageFormat> {
        Json(self.format)
    }

    /// Its width and height.
    #[getter]
    fn size(&self) -> (u32, u32) {
        (self.size.width, self.size.height)
    }

    /// Writes it as a PNG, JPEG or WebP, by the path's extension.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let format = format_of(&path)?.unwrap_or(self.format);
        let converted = py.detach(|| {
            (format != self.format).then(|| exo_vision::convert(&self.file, format)).transpose()
        });
        let converted =
            converted.map_err(|fault| Kind::Internal.error(format!("the image {fault}")))?;
        let written = py.detach(|| std::fs::write(&path, converted.as_ref().unwrap_or(&self.file)));
        Ok(written.map_err(|cause| with_path(&path, &cause))?)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        self.data(py)
    }

    fn _repr_png_<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyBytes>> {
        self.file_if(py, ImageFormat::Png)
    }

    fn _repr_jpeg_<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyBytes>> {
        self.file_if(py, ImageFormat::Jpeg)
    }

    /// IPython has no hook for WebP.
    fn _repr_html_(&self) -> Option<String> {
        (self.format == ImageFormat::Webp).then(|| {
            let (media_type, digits) =
                (self.format.media_type(), BASE64_STANDARD.encode(&self.file));
            format!("<img src=\"data:{media_type};base64,{digits}\" alt=\"A generated picture\">")
        })
    }

    fn __repr__(&self) -> String {
        format!("<Image {} {}, seed {}>", self.size, self.format.extension(), self.seed)
    }
}

/// Unset for a path with no extension.
fn format_of(path: &Path) -> Result<Option<ImageFormat>, Error> {
    let Some(extension) = path.extension() else { return Ok(None) };
    serde_json::from_value(json!(extension.to_string_lossy().to_lowercase())).map_err(|_| {
        let path = path.display();
        Kind::InvalidRequest.error(format!("{path} must end in .png, .jpg, .jpeg or .webp"))
    })
}

fn with_path(path: &Path, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}

/// Reads the events of one call.
pub(crate) struct Collector {
    on_progress: Option<Py<PyAny>>,
    on_preview: Option<Py<PyAny>>,
    image: Option<Image>,
}

impl Collector {
    pub(crate) fn new(on_progress: Option<Py<PyAny>>, on_preview: Option<Py<PyAny>>) -> Self {
        Self { on_progress, on_preview, image: None }
    }

    /// The request for one picture. `images` is one input or a list of them.
    pub(crate) fn request(
        &self,
        model: &str,
        prompt: String,
        images: Option<&Bound<'_, PyAny>>,
        options: Option<Keywords>,
    ) -> PyResult<GenerationRequest> {
        let previews = if self.on_preview.is_some() { DEFAULT_PREVIEWS } else { 0 };
        let mut fields = json!({
            "model": model,
            "prompt": {"image": {"prompt": prompt, "partial_images": previews}},
            "sampling": {},
        });
        let options = options.into_iter().flat_map(|options| options.0);
        for (name, value) in options.filter(|(_, value)| !value.is_null()) {
            set_option(&mut fields, &name, value)?;
            // One at a time, so that the error can name the option.
            parse(&fields).map_err(|cause| invalid(&name, format!("{name}: {cause}")))?;
        }
        let mut request = parse(&fields).map_err(|cause| Kind::InvalidRequest.error(cause))?;
        if let (Prompt::Image(prompt), Some(images)) = (&mut request.prompt, images) {
            prompt.images = data_urls(images)?;
        }
        Ok(request)
    }

    /// Gives the picture with the last event. An error, even a callback's, ends the call.
    pub(crate) fn take(
        &mut self,
        py: Python<'_>,
        event: GenerationEvent,
    ) -> PyResult<Option<Image>> {
        match event {
            GenerationEvent::ImageProgress(progress) => {
                if let Some(callback) = &self.on_progress {
                    callback.call1(py, (Json(progress),))?;
                }
            }
            GenerationEvent::ImagePreview(preview) => {
                if let Some(callback) = &self.on_preview {
                    callback.call1(py, (Image::new(preview.image)?,))?;
                }
            }
            GenerationEvent::Image(image) => self.image = Some(Image::new(image)?),
            GenerationEvent::Finished(_) => {
                let none = || Kind::Internal.raise("the reply ended without a picture");
                return self.image.take().map(Some).ok_or_else(none);
            }
            GenerationEvent::Failed(error) => return Err(Error::from(error).into()),
            _ => {}
        }
        Ok(None)
    }
}

fn parse(fields: &Value) -> serde_json::Result<GenerationRequest> {
    serde_json::from_value(fields.clone())
}

fn invalid(param: &str, message: String) -> Error {
    GenerationError::invalid(param, message).into()
}

fn set_option(fields: &mut Value, name: &str, value: Value) -> Result<(), Error> {
    if name == "seed" {
        fields["sampling"]["seed"] = value;
        return Ok(());
    }
    let found = OPTIONS.iter().find(|(option, _)| *option == name);
    let (_, field) =
        found.ok_or_else(|| invalid(name, format!("there is no option named {name}")))?;
    fields["prompt"]["image"][field] = match (name, value.as_array().map(Vec::as_slice)) {
        ("size", Some([width, height])) => json!(format!("{width}x{height}")),
        _ => value,
    };
    Ok(())
}

fn data_urls(images: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    if images.is_instance_of::<PyList>() || images.is_instance_of::<PyTuple>() {
        images.try_iter()?.map(|image| data_url(&image?)).collect()
    } else {
        Ok(vec![data_url(images)?])
    }
}

fn data_url(image: &Bound<'_, PyAny>) -> PyResult<String> {
    let py = image.py();
    if let Ok(text) = image.extract::<String>()
        && text.starts_with("data:")
    {
        return Ok(text);
    }
    let file = if let Ok(image) = image.cast::<Image>() {
        image.get().file.clone()
    } else if let Ok(bytes) = image.cast::<PyBytes>() {
        bytes.as_bytes().to_vec()
    } else if let Ok(bytes) = image.cast::<PyByteArray>() {
        bytes.to_vec()
    } else if let Ok(path) = image.extract::<PathBuf>() {
        py.detach(|| read_within_limit(&path)).map_err(|cause| with_path(&path, &cause))?
    } else if image.hasattr("getexif")? {
        png_of_pillow(image)?
    } else {
        let kind = image.get_type().name()?;
        let message = format!("an image is a path, bytes, an Image or Pillow's, not {kind}");
        return Err(invalid("image", message).into());
    };
    // The media type is read from the file.
    Ok(py.detach(|| {
        format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(file))
    }))
}

/// A file that is cut here is too large all the same, which validation then says.
fn read_within_limit(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?.take(MAX_INPUT_IMAGE_BYTES as u64);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn png_of_pillow(image: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let py = image.py();
    let mut upright = py.import("PIL.ImageOps")?.call_method1("exif_transpose", (image,))?;
    // Pillow's conversion would clip 16 bits to 8 rather than scale them.
    if !upright.getattr("mode")?.extract::<String>()?.starts_with("I;16") {
        upright = upright.call_method1("convert", ("RGBA",))?;
    }
    let buffer = py.import("io")?.call_method0("BytesIO")?;
    upright.call_method1("save", (&buffer, "PNG"))?;
    Ok(buffer.call_method0("getvalue")?.cast::<PyBytes>()?.as_bytes().to_vec())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Image>()
}
