"""Convert a PDF with docling, through a server that runs granite-docling: docling_client.py FILE URL"""

import sys

from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, VlmEngineType
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

if __name__ == "__main__":
    file, url = sys.argv[1:]
    engine = ApiVlmEngineOptions(engine_type=VlmEngineType.API, url=url, timeout=1200)
    model = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    options = VlmPipelineOptions(vlm_options=model, enable_remote_services=True)
    formats = {InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
    result = DocumentConverter(format_options=formats).convert(file)
    print(result.document.export_to_markdown())
    print(f"{result.status.value}: {len(result.pages)} page(s)", file=sys.stderr)
