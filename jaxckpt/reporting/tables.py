from jaxckpt.reporting.text import Table as Table
from jaxckpt.reporting.text import as_html as as_html
from jaxckpt.reporting.text import as_lines as as_lines
