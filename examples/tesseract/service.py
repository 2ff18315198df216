"""A submit-and-poll OCR service around tesseract. It also serves page images to try it on."""

import os
import subprocess
import uuid
from email import message_from_bytes
from io import BytesIO

from fastapi import BackgroundTasks, FastAPI, HTTPException, Request, Response
from PIL import Image, ImageDraw, ImageFont

app = FastAPI()
jobs: dict[str, dict[str, str]] = {}


@app.post("/jobs", status_code=202)
async def create_job(request: Request, background: BackgroundTasks) -> dict[str, str]:
    head = f"Content-Type: {request.headers.get('content-type')}\r\n\r\n".encode()
    form = message_from_bytes(head + await request.body())
    uploads = [part.get_payload(decode=True) for part in form.walk() if part.get_filename()]
    if len(uploads) != 1:
        raise HTTPException(400, "upload one image")
    job_id = uuid.uuid4().hex
    jobs[job_id] = {"state": "running"}
    background.add_task(read, job_id, uploads[0])
    return {"id": job_id}


@app.get("/jobs")
def list_jobs() -> list[str]:
    """What a paid service would bill for."""
    return list(jobs)


@app.get("/jobs/{job_id}")
def get_job(job_id: str) -> dict[str, str]:
    if job_id not in jobs:
        raise HTTPException(404, "no such job")
    return jobs[job_id]


@app.get("/page.png")
def draw_page(text: str) -> Response:
    """Stands in for the object store that would hold real scans."""
    page = Image.new("L", (1200, 200), "white")
    ImageDraw.Draw(page).text((40, 60), text, font=ImageFont.load_default(48))
    return Response(as_png(page), media_type="image/png")


def read(job_id: str, upload: bytes) -> None:
    try:
        # tesseract would take anything but an image for a list of files to open.
        image = as_png(Image.open(BytesIO(upload)))
        done = subprocess.run(
            ["tesseract", "stdin", "stdout"],
            input=image,
            capture_output=True,
            check=True,
            env=os.environ | {"OMP_THREAD_LIMIT": "1"},
        )
    except (OSError, subprocess.CalledProcessError) as error:
        jobs[job_id] = {"state": "error", "message": str(error)}
    else:
        jobs[job_id] = {"state": "done", "text": done.stdout.decode().strip()}


def as_png(image: Image.Image) -> bytes:
    png = BytesIO()
    image.save(png, "PNG")
    return png.getvalue()
