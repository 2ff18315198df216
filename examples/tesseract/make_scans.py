"""Draw some invoices into scans/, and list them in scans.xlsx as an office would."""

import sys
from datetime import date, timedelta
from pathlib import Path

from openpyxl import Workbook
from PIL import Image, ImageDraw, ImageFont

CLIENTS = ["Zoë Lefèvre", "Müller & Söhne", "Château d'Ô", "São João"]


def make_scans(folder: Path, count: int) -> None:
    (folder / "scans").mkdir(exist_ok=True)
    book = Workbook()
    sheet = book.worksheets[0]
    sheet.append(["Factures reçues"])
    sheet.append([])
    sheet.append(["Numéro", "Client", "Échéance", "Fichier"])
    for number in range(1, count + 1):
        name = f"scans/reçu {number:03}.png"
        page = Image.new("L", (700, 120), "white")
        text = f"Invoice {4200 + number} is due"
        ImageDraw.Draw(page).text((30, 30), text, font=ImageFont.load_default(48))
        page.save(folder / name)
        due = date(2030, 1, 1) + timedelta(days=number)
        sheet.append([f"{number:03}", CLIENTS[number % len(CLIENTS)], due, name])
    book.save(folder / "scans.xlsx")


if __name__ == "__main__":
    make_scans(Path(), int(sys.argv[1]) if len(sys.argv) > 1 else 150)
